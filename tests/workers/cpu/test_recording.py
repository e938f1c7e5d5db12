"""A recorded pass gives the bits of the eager one."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from hwspec.ops.base import Norm
from hwspec.workers.cpu.recording import RecordedForward
from tests.workers.cpu.test_kernels import ancestry, every_format, every_set, make_ops
from tests.workers.cpu.test_kernels_invariance import PROMPT, Model


@every_set
@every_format
def test_replay_equals_eager_for_windows_of_any_shape(instruction_set, dtype, quantization):
    ops = make_ops(instruction_set, dtype, quantization)
    eager, replayed = Model(ops), Model(ops)
    forward = RecordedForward(ops, replayed.forward, 40)
    assert all(cache.isnan().all() for cache in replayed.caches), "recording runs no kernel"
    for window in (
        eager.window([PROMPT[:3], PROMPT[:36], [7]], [0, 0, 0]),
        eager.window([[5]], [3]),
        eager.window([[1, 2, 3], [4, 5, 6]], [4, 36], tree_mask=ancestry([-1, 0, 0]).repeat(2, 1)),
    ):
        assert torch.equal(forward(window), eager.forward(window))


def test_a_recording_keeps_its_weights_and_caches_alive():
    model = Model(ops := make_ops())
    window = model.window([PROMPT], [0])
    expected = model.forward(window)
    forward = RecordedForward(ops, model.forward, len(PROMPT))
    del model, ops
    gc.collect()
    assert torch.equal(forward(window), expected)


def test_dropped_buffers_are_used_again_and_held_ones_are_not():
    model = Model(ops := make_ops())
    norm = Norm(torch.linspace(1, 2, 70), 1e-5)

    def run(window):
        x = held = ops.embed(model.decoder.embedding, window)
        for _ in range(200):
            x = ops.norm(x, norm)
        return ops.add_norm(x, held, norm)[0]

    with torch.profiler.profile(profile_memory=True) as profile:
        forward = RecordedForward(ops, run, 8)
    assert sum(event.self_cpu_memory_usage for event in profile.events()) == 3 * 8 * 70 * 4
    window = model.window([[1, 2, 3]], [0])
    assert torch.equal(forward(window), run(window))


def test_other_threads_stay_eager_during_a_recording():
    model = Model(ops := make_ops())
    expected = model.logits(PROMPT)

    def run(window):
        with ThreadPoolExecutor(1) as executor:
            assert torch.equal(executor.submit(model.logits, PROMPT).result(), expected)
        return model.forward(window)

    RecordedForward(ops, run, 8)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("change", [torch.Tensor.clone, torch.Tensor.zero_, lambda x: x[:1]])
def test_torch_ops_in_a_recorded_function_are_refused(change, inference):
    model = Model(ops := make_ops())
    with torch.inference_mode(inference), pytest.raises(ValueError, match="torch's ops do not replay"):
        RecordedForward(ops, lambda window: change(model.forward(window)), 8)
    assert model.logits([1]).isfinite().all(), "the ops are eager again"


def test_a_changed_window_in_a_recorded_function_is_refused():
    model = Model(ops := make_ops())
    with pytest.raises(ValueError, match="its window unchanged"):
        RecordedForward(ops, lambda window: model.forward(replace(window, positions=torch.arange(8))), 8)


def test_a_window_beyond_max_tokens_is_refused():
    model = Model(ops := make_ops())
    with pytest.raises(ValueError, match="9 tokens, but there is room for 8"):
        RecordedForward(ops, model.forward, 8)(model.window([PROMPT[:9]], [0]))
    with pytest.raises(ValueError, match="at least 1"):
        RecordedForward(ops, model.forward, 0)
