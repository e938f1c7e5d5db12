"""What a command must not spend time on before its first token. Each test needs a process with nothing imported."""

import subprocess
import sys

from tests.cli.test_app import ROOT

CHECKS = """
needless = {"transformers.activations", "transformers.modeling_utils", "torch._dynamo", "sympy"} & set(sys.modules)
assert not needless, needless
assert gc.get_stats()[2]["collections"] == 0, "a full collection scanned the imports"
assert gc.get_threshold() == thresholds
"""
GENERATE = """
assert main(["generate", sys.argv[1], "hi", "--device", "cpu", "--max-tokens", "1"]) == 0
"""
VALIDATORS_STILL_WORK = """
from transformers.utils.type_validators import ACT2FN as deferred
assert "silu" in deferred and "none such" not in deferred
from transformers.activations import ACT2FN, SiLUActivation
assert list(deferred) == list(ACT2FN) and len(deferred) == len(ACT2FN) and type(deferred["silu"]) is SiLUActivation
"""
SERVE = """
def stop_when_serving(record):
    if record.msg.startswith("serving"):
        raise KeyboardInterrupt

logging.getLogger("hwspec.server.run").addFilter(stop_when_serving)
assert main(["serve", sys.argv[1], "--device", "cpu", "--port", "0"]) == 130
"""


def run(target, code):
    code = f"import gc, logging, sys\nfrom hwspec.cli import main\nthresholds = gc.get_threshold()\n{code}"
    process = subprocess.run(
        [sys.executable, "-c", code, target], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr


def test_generate_imports_no_modeling_code_until_a_validator_needs_it(target):
    run(target, GENERATE + CHECKS + VALIDATORS_STILL_WORK)


def test_serve_imports_no_modeling_code_and_makes_no_full_collection(target):
    run(target, SERVE + CHECKS)
