"""XLA and OpenVINO, beyond the conformance suite. Both compile for real."""

import gc
import logging
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from importlib import util
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks.compilers import count_compiles
from hwspec import LLM, InvalidInputError, LocalExecutor, SamplingParams, SpecDecodeWorker, WorkerConfig
from hwspec.plan import make_plan
from hwspec.workers import Group
from hwspec.workers.openvino import operators as openvino_operators
from hwspec.workers.static import extras
from hwspec.workers.xla import XLAWorker
from hwspec.workers.xla import operators as xla_operators
from hwspec.workers.xla import runtime as xla_runtime
from tests import families, tiny
from tests.compilers import COMPILERS, ONE_BUCKET, OPENVINO, XLA
from tests.heads import make_head
from tests.models.logits import logits_of, transformers_logits, window_of
from tests.priced import priced
from tests.scripted import greedy, tokens

PACKAGE = Path(extras.__file__).parents[1]
LIMITS = {"max_model_len": 40, "max_num_seqs": 4}
PROMPTS = ["a", "Hello, world", "x" * 20]
PARAMS = [
    greedy(max_tokens=12),
    greedy(max_tokens=12, temperature=0.9, top_k=20, seed=1, repetition_penalty=1.2),
    SamplingParams(temperature=1, seed=2, max_tokens=12, structured_outputs={"regex": "[a-f]{3}-forced-[0-9]"}),
]
each_compiler = pytest.mark.parametrize("device", COMPILERS)


def new_worker(device, model, **device_options):
    backend, options = COMPILERS[device]
    return backend(WorkerConfig(model, device_options=options | ONE_BUCKET | device_options, **LIMITS))


@pytest.mark.parametrize(("device", "draft_device"), [("xla", "openvino"), ("openvino", "xla")])
def test_each_drafts_for_the_other_with_sampling_and_a_grammar(make_llm, plain, target, draft, device, draft_device):
    compiles = count_compiles("xla")
    pair = new_worker(device, target), new_worker(draft_device, draft)
    llm = make_llm(SpecDecodeWorker.create(*pair))
    policy = priced(llm)
    assert len(compiles) == 3
    assert tokens(llm.generate(PROMPTS, PARAMS)) == tokens(plain.generate(PROMPTS, PARAMS))
    assert 0 < llm.stats().num_accepted_tokens < llm.stats().num_draft_tokens
    assert policy.accepted_leaves
    assert len(compiles) == 3


@each_compiler
@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("gpt_oss", "float32", 2e-4), ("olmo2", "bfloat16", 0.3)])
def test_single_tokens_across_context_buckets_equal_transformers(tmp_path, device, name, dtype, tolerance):
    """The suite runs here with one wide bucket. Only a narrow one gathers experts, and multiplies a single row.

    Of the two short contexts, one divides the block and one does not.
    """
    model = families.make_model(name, **{"num_local_experts": 24} if name == "gpt_oss" else {})
    buckets = {"batch_buckets": [1], "width_buckets": [1], "context_buckets": [4, 7]}
    worker, text = new_worker(device, tiny.save(tmp_path, model, None), **buckets), list(range(5, 14))
    worker.config = replace(worker.config, dtype=dtype)
    expected = transformers_logits(model, text)
    LocalExecutor(worker).initialize_cache(2, 0)
    in_block_1 = window_of(worker, text)
    in_block_1 = replace(in_block_1, cache_rows=in_block_1.cache_rows + 40, block_tables=in_block_1.block_tables + 1)
    torch.testing.assert_close(worker.logits(worker.forward(in_block_1)).float(), expected, atol=tolerance, rtol=0)
    assert (expected[-1] - expected[-2]).abs().max() > 5 * tolerance


def address(buffer):
    return buffer.unsafe_buffer_pointer() if isinstance(buffer, jax.Array) else buffer.data.ctypes.data


@each_compiler
def test_a_pass_writes_into_the_caches_own_memory(target, device):
    worker = new_worker(device, target)
    logits_of(worker, [1, 2, 3])
    addresses, (entries, _) = [address(cache) for cache in worker.caches], worker.read_kv_block(0)
    worker.forward(window_of(worker, [1, 2, 4]))
    assert [address(cache) for cache in worker.caches] == addresses
    assert (worker.read_kv_block(0)[0][:3] != entries[:3]).any(dim=1).tolist() == [False, False, True]


@each_compiler
def test_a_second_start_takes_its_graphs_from_the_disk_unless_they_are_damaged(target, tmp_path, device, caplog):
    """A graph that is compiled again is written again."""

    def start():
        logits = logits_of(new_worker(device, target, cache_dir=tmp_path), [1, 2, 3]).tolist()
        return logits, {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    with caplog.at_level(logging.INFO, "hwspec"):
        logits, files = start()
    assert "Compiling 3 graphs" in caplog.text
    assert len(files) == 2 * 3  # with their checksums
    assert start() == (logits, files)

    largest = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    largest.chmod(0o600)
    with largest.open("r+b") as file:
        file.seek(700)
        file.write(bytes(100))
    again, mended = start()
    assert again == logits
    assert f"{largest.name}' is damaged" in caplog.text
    assert {name for name in files if files[name] != mended[name]} == {largest.name, f"{largest.name}.crc32"}


def test_xla_frees_its_weights_at_shutdown(target):
    """On the CPU a buffer shares its tensor's memory."""
    sent, before_the_pass = [], []

    class Watched(XLAWorker):
        def to_buffer(self, tensor):
            sent.append(StorageWeakRef(tensor.untyped_storage()))
            return super().to_buffer(tensor)

        def forward(self, window):
            before_the_pass[:] = sent
            return super().forward(window)

    worker = Watched(WorkerConfig(target, device_options=XLA | ONE_BUCKET, **LIMITS))
    logits_of(worker, [1])
    # XLA's own thread holds a call's arguments, weights included, for a moment after the result is ready.
    deadline = time.monotonic() + 30
    while not all(storage.expired() for storage in sent[len(before_the_pass) :]):
        assert time.monotonic() < deadline, "XLA still holds the inputs of the pass"
        time.sleep(0.01)
        gc.collect(0)
    assert sum(not storage.expired() for storage in sent) > 10
    worker.shutdown()
    assert [storage for storage in sent if not storage.expired()] == []


def test_a_signal_is_handled_after_two_openvino_workers_have_gone(target):
    """If each had its own `Core`, dropping the older one first would make this signal end the process."""
    workers = [new_worker("openvino", target) for _ in range(2)]
    for worker in workers:
        logits_of(worker, [1])
    del worker
    while workers:
        del workers[0]
        gc.collect()
    handled = []
    previous = signal.signal(signal.SIGUSR1, lambda number, _: handled.append(number))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)
    assert handled == [signal.SIGUSR1]


def test_openvinos_disk_cache_holds_no_weights(tmp_path):
    model = tiny.save(tmp_path / "model", tiny.make_model(intermediate_size=4096), None)
    worker = new_worker("openvino", model, cache_dir=tmp_path / "cache")
    logits_of(worker, [1])
    assert sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) < worker.describe().weight_bytes / 4


def test_telemetry_is_turned_off_before_openvino_is_imported():
    script = (
        "import sys, hwspec.workers.openvino; assert 'openvino' not in sys.modules;"
        "from openvino_telemetry import Telemetry; assert Telemetry.opted_out_by_env()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OPENVINO_TELEMETRY_OPTOUT"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.parametrize(("device", "library"), [("xla", "jax"), ("openvino", "openvino")])
def test_a_missing_extra_is_named_and_is_not_needed_for_a_plan(target, monkeypatch, device, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InvalidInputError, match=f"{library} cannot be .* run `pip install {library}`") as error:
        LLM(target, device=device, device_options=COMPILERS[device][1])
    assert "install hwspec" not in str(error.value)
    assert make_plan(target, device=device, device_memory=1).fits


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("xla", {"device_options": {"platform": "gpu"}}, "platform must be 'tpu' or 'cpu'"),
        ("xla", {"device_options": XLA, "enforce_eager": True}, "enforce_eager must be off"),
        ("xla", {"device_options": XLA | {"cache_dir": 3}}, "cache_dir must be a folder's path"),
        ("xla", {"device_options": XLA | {"cache_dir": __file__}}, "cannot be cached in .*test_compilers.py"),
        ("openvino", {"device_options": {"device": "AUTO"}}, "device must be 'CPU', 'GPU', 'NPU'"),
        ("openvino", {"device_options": OPENVINO | {"device": "NPU.7"}}, "finds no device 'NPU.7', only CPU"),
        ("openvino", {"quantization": "int8"}, "does not support quantization"),
    ],
)
def test_bad_options_are_refused(target, device, options, message):
    with pytest.raises(InvalidInputError, match=message):
        LLM(target, device=device, **options)


@pytest.mark.skipif(util.find_spec("libtpu") is not None, reason="needs a machine without libtpu")
def test_xla_never_falls_back_to_the_cpu():
    assert "libtpu is not installed" in XLAWorker.unavailable_reason({})


def test_openvino_refuses_tensor_parallelism(target):
    with pytest.raises(InvalidInputError, match="tensor_parallel_size must be 1"):
        new_worker("openvino", target).init_device(Group(0, 2, 0, 2))


def test_a_head_cannot_share_kv_with_another_compilers_cache(target, tmp_path):
    head = new_worker("openvino", make_head(tmp_path, tiny.make_model()).folder)
    pair = SpecDecodeWorker.create(new_worker("xla", target), head, kv_sharing_mapping={0: 1})
    with pytest.raises(InvalidInputError, match=r"the head's is float32 on openvino .* target's float32 on xla"):
        pair.init_device()


@each_compiler
def test_a_backend_is_at_most_200_lines_beside_its_operators_and_none_is_for_speculation(device):
    source = "".join(path.read_text() for path in (PACKAGE / device).glob("*.py") if path.name != "operators.py")
    assert 100 < len(source.splitlines()) <= 200
    source += (PACKAGE / device / "operators.py").read_text()
    assert [word for word in ("draft", "speculat", "propos", "accept", "eagle") if word in source.lower()] == []


def test_the_guide_lists_the_operators_that_both_tables_have():
    guide = (PACKAGE.parents[1] / "docs/compilers.md").read_text()
    listed = set(re.findall(r"`(\w+)`", guide[guide.index("| Kind | ATen") : guide.index("A later release")]))
    assert listed == set(xla_operators.OPERATORS)
    assert listed - set(openvino_operators.OPERATORS) == {"all_reduce", "all_gather_into_tensor", "wait_tensor"}


def test_each_tpu_rank_is_numbered_by_its_chip(monkeypatch):
    """Only the variables are checked. No TPU has read them."""
    gathered = iter([[7000, 7001, 7002, 7003], [6, 5, 7, 4]])  # each rank's port, then its chip
    collectives = SimpleNamespace(all_gather=lambda _: torch.tensor(next(gathered)))
    monkeypatch.setattr(os, "environ", {"TPU_VISIBLE_CHIPS": "6"})
    xla_runtime._take_one_chip(Group(0, 4, 0, 4, collectives))
    assert (os.environ["CLOUD_TPU_TASK_ID"], os.environ["TPU_PROCESS_PORT"]) == ("2", "7002")
    assert os.environ["TPU_PROCESS_ADDRESSES"].split(",")[2] == "localhost:7002"
    with pytest.raises(InvalidInputError, match="4 or 8 chips of one host"):
        xla_runtime._take_one_chip(Group(0, 8, 0, 4))
