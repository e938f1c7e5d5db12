"""Starting, describing and stopping."""

from __future__ import annotations

import pickle

from hwspec.testing.check import check
from hwspec.testing.faults import require
from hwspec.testing.rig import Rig


@check(fix="Keep __init__ to plain settings. Open the device in init_device, and read weights in load_model.")
def picklable(rig: Rig) -> None:
    worker = rig.new_worker()
    copy = pickle.loads(pickle.dumps(worker))
    require(type(copy) is type(worker) and copy.config == worker.config, "a pickled worker came back as another")


@check(fix="init_device, load_model, determine_num_available_blocks and initialize_cache must work in that order.")
def starts(rig: Rig) -> None:
    probe = rig.target
    info = probe.info
    require(pickle.loads(pickle.dumps(info)) == info, "describe() does not survive pickling")
    for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens"):
        found, limit = getattr(info, name), getattr(rig.config, name)
        require(found >= 1 and found <= (limit or found), f"describe() gives {name}={found} under a limit of {limit}")
    swaps = info.capabilities.swap
    require(
        probe.num_host_blocks > 0 if swaps and rig.config.swap_space else probe.num_host_blocks == 0,
        f"{probe.num_host_blocks} blocks to swap to are offered with swap_space={rig.config.swap_space} and "
        f"Capabilities.swap={swaps}",
    )


@check(fix="shutdown must release only what exists, since it is also called after a start that failed halfway.")
def stops_at_any_stage(rig: Rig) -> None:
    stages = ("init_device", "load_model")  # `block_count` stops a worker that has a cache
    for count in range(len(stages) + 1):
        worker = rig.new_worker()
        try:
            for stage in stages[:count]:
                getattr(worker, stage)()
        finally:
            worker.shutdown()
        worker.shutdown()
