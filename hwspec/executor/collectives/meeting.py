"""How ranks find each other: at a TCP store on rank 0's node."""

from __future__ import annotations

import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch.distributed as dist

from hwspec.executor.collectives.links import PATIENCE
from hwspec.ops.group import Group


def open_store(address: str) -> dist.TCPStore:
    """Serve on a free port of this one address. Left to itself, torch would listen on every interface."""
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.bind((address, 0))
    port = listener.getsockname()[1]
    with _no_name_server():
        return dist.TCPStore(
            address, port, is_master=True, timeout=PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def join_store(address: str, port: int) -> dist.TCPStore:
    with _no_name_server():
        return dist.TCPStore(address, port, timeout=PATIENCE)


def export_place(place: Group, own_address: str, store: dist.TCPStore) -> None:
    """Set what communication libraries read from the environment, as torchrun does."""
    os.environ.update(
        MASTER_ADDR=store.host,
        MASTER_PORT=str(store.port),
        RANK=str(place.rank),
        WORLD_SIZE=str(place.size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_WORLD_SIZE=str(place.local_size),
    )
    # By default gloo picks its interface by the host name, which often resolves to an address that other nodes cannot
    # reach.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if ipaddress.ip_address(own_address).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


class _ResolverState(ctypes.Structure):
    """The start of `_res` in <resolv.h>, of which each thread has its own."""

    _fields_ = (("retrans", ctypes.c_int), ("retry", ctypes.c_int))


@contextmanager
def _no_name_server() -> Iterator[None]:
    """Turn off DNS queries in this thread.

    For a log message, torch looks up the name of the store's address, even loopback, and waits for the reply.
    """
    libc = ctypes.CDLL(None)
    initialize, get_state = getattr(libc, "__res_init", None), getattr(libc, "__res_state", None)
    if not (initialize and get_state):  # not glibc
        yield
        return
    initialize()
    get_state.restype = ctypes.POINTER(_ResolverState)
    state = get_state().contents
    attempts, state.retry = state.retry, 0
    try:
        yield
    finally:
        state.retry = attempts
