"""Check that an EAGLE-3 head gives the logits of the `speculators` package, on random weights that it saved itself.

That package needs an environment of its own, which docs/heads.md sets up. Then run
`python -m benchmarks.speculators_check PYTHON`, where PYTHON is that environment's interpreter.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

VOCAB_SIZE, NUM_LAYERS, PROMPT_LEN, LEVELS = 300, 10, 21, 4
TOLERANCE = 1e-4  # on logits whose standard deviation is about 1
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
}
CASES: dict[str, dict] = {
    "plain": {},
    "norm_before_residual": {"norm_before_residual": True},
    "norm_before_fc": {"norm_before_fc": True},
    "fc_norm": {"fc_norm": True},
    "norm_output": {"norm_output": True},
    "three flags": {"norm_before_residual": True, "fc_norm": True, "norm_output": True},
    "whole vocabulary": {"draft_vocab_size": VOCAB_SIZE},
    "four named layers": {"target_layer_ids": [1, 4, 6, 9]},
    "two layers": {"layer": {"num_hidden_layers": 2}},
    "biases": {"layer": {"attention_bias": True, "mlp_bias": True}},
    "rope_theta": {"layer": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
    "qwen3": {"family": "qwen3", "layer": {"head_dim": 32}},
}


def randomize(model: torch.nn.Module) -> None:
    """Weights large enough to matter, and norms that differ from one another."""
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        parameter.copy_(1 + 0.2 * noise if parameter.dim() == 1 else noise / parameter.shape[1] ** 0.5)


def write_references(folder: Path) -> None:
    """Runs in the other environment: a target, a head for each case, and the head's logits over all levels."""
    import transformers
    from loguru import logger
    from speculators.models.eagle3 import Eagle3DraftModel

    logger.disable("speculators")
    transformers.logging.disable_progress_bar()
    print(f"speculators {version('speculators')}, transformers {version('transformers')}, torch {torch.__version__}")
    torch.manual_seed(0)
    target = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, num_hidden_layers=NUM_LAYERS)).eval()
    randomize(target)
    target.save_pretrained(folder / "target")
    token_ids = torch.randint(VOCAB_SIZE, (1, PROMPT_LEN + LEVELS - 1))
    states = target(token_ids, output_hidden_states=True).hidden_states
    for name, case in CASES.items():
        options = {"draft_vocab_size": 101, "norm_before_residual": False, "ttt_steps": LEVELS} | case
        settings = SHAPE | {"num_hidden_layers": 1} | options.pop("layer", {})
        layer = transformers.AutoConfig.for_model(options.pop("family", "llama"), **settings)
        kept = torch.randperm(VOCAB_SIZE)[: options["draft_vocab_size"]].sort().values
        head = Eagle3DraftModel.from_training_args(
            layer,
            t2d=torch.isin(torch.arange(VOCAB_SIZE), kept),
            d2t=kept - torch.arange(len(kept)),
            verifier_name_or_path=str(folder / "target"),
            draft_attn_impl="eager",
            **options,
        ).eval()
        randomize(head)
        head.save_pretrained(folder / name)
        levels: list[torch.Tensor] = []
        head.lm_head.register_forward_hook(lambda _module, _input, output, seen=levels: seen.append(output))
        # Its row i pairs token i + 1 with state i, and each level takes the next true token and its own last state.
        read = torch.cat([states[index][:, :-1] for index in head.target_layer_ids], dim=-1)
        head(read, token_ids[:, 1:], torch.zeros_like(token_ids[:, 1:]), ttt_steps=LEVELS)
        logits = torch.full((PROMPT_LEN + LEVELS - 2, VOCAB_SIZE), -torch.inf)
        logits[:, kept] = torch.cat([levels[0][0, : PROMPT_LEN - 2], *(each[:, PROMPT_LEN - 2] for each in levels)])
        save_file({"token_ids": token_ids[0], "logits": logits}, folder / f"{name}.safetensors")


def hwspec_logits(target_folder: Path, head_folder: Path, token_ids: torch.Tensor) -> torch.Tensor:
    """Every row of the prompt, on the states of hwspec's own target, and then one row for each further level."""
    from hwspec import WorkerConfig
    from hwspec.models.drafters.eagle.layouts import read_head_spec
    from hwspec.workers import Window
    from hwspec.workers.cpu import CPUWorker
    from hwspec.workers.role import Role, assign_role

    target, head = (CPUWorker(WorkerConfig(str(folder))) for folder in (target_folder, head_folder))
    spec = read_head_spec(head.source, None, target.spec, target.source)
    assign_role(head, Role(is_draft=True, head=spec))
    assign_role(target, Role(state_layers=spec.state_layers))
    blocks = torch.arange(target.max_model_len // target.block_size)
    for worker in (target, head):
        worker.init_device()
        worker.load_model()
        worker.initialize_cache(len(blocks), 0)

    def window(tokens: torch.Tensor, start: int, **states: object) -> Window:
        count, end = len(tokens), start + len(tokens)
        rows = torch.arange(start, end)
        starts, lens = torch.tensor([0, count]), torch.tensor([end])
        return Window(tokens, rows, rows, starts, lens, blocks[None], (count,), end, **states)

    states = target.forward(window(token_ids[: PROMPT_LEN - 1], 0))[:, target.spec.hidden_size :].contiguous()
    outputs = [head.forward(window(token_ids[1:PROMPT_LEN], 0, states=states)).clone()]
    for index in range(PROMPT_LEN, len(token_ids)):
        level = window(token_ids[index : index + 1], index - 1, states=outputs[-1][-1:], own_states=True)
        outputs.append(head.forward(level).clone())
    return head.logits(torch.cat(outputs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of an environment that has speculators")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.write:
        write_references(arguments.write)
        return 0
    errors = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run([arguments.python, "-W", "ignore", __file__, arguments.python, "--write", folder], check=True)
        for name in CASES:
            reference = load_file(folder / f"{name}.safetensors")
            actual, expected = (
                hwspec_logits(folder / "target", folder / name, reference["token_ids"]),
                reference["logits"],
            )
            errors.append(float(torch.where(actual == expected, 0, actual - expected).abs().max()))
            print(f"{name:22} largest difference {errors[-1]:.1e}")
    agree = all(error < TOLERANCE for error in errors)
    print(f"{'All' if agree else 'NOT all'} {len(CASES)} heads agree within {TOLERANCE:g} over {LEVELS} levels.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
