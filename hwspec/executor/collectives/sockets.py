"""Links between the ranks of one Linux host, where gloo's threads would take longer than computing a small layer."""

from __future__ import annotations

import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable

import numpy as np
import torch.distributed as dist

from hwspec.executor.collectives.links import Bytes, LostPeerError

# Ranks reach a collective within about this time of each other, and waking a sleeping core can take as long.
SPIN_SECONDS = 0.002
BUFFER_BYTES = 4 * 2**20  # asked for; the kernel may grant less
_RANK = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid

_Transfers = dict[int, memoryview]  # by peer: what is still to be sent or received


class SocketLinks:
    """A Unix socket between each pair of ranks, driven by the calling thread.

    With sockets, the OS orders memory accesses on any processor and reports a dead peer at once, and an abstract
    address leaves no file behind. With `spin`, a rank polls briefly before it sleeps, which is faster only when each
    rank has its own core.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, spin: bool) -> None:
        self._rank, self._size = rank, size
        self._spin_seconds = SPIN_SECONDS if spin else 0
        self._peers = _connect(store, rank, size)

    def gather(self, data: Bytes) -> Bytes:
        parts = np.empty((self._size, len(data)), dtype=np.uint8)
        self._transfer(dict.fromkeys(self._peers, data.data), {peer: parts[peer].data for peer in self._peers})
        parts[self._rank] = data
        return parts

    def broadcast(self, data: Bytes) -> None:
        if self._rank == 0:
            self._transfer(dict.fromkeys(self._peers, data.data), {})
        else:
            self._transfer({}, {0: data.data})

    def close(self) -> None:
        for link in self._peers.values():
            link.close()

    def _transfer(self, outgoing: _Transfers, incoming: _Transfers) -> None:
        """Both directions advance together: two ranks that only sent would fill their buffers and wait forever."""
        spin_until = time.perf_counter() + self._spin_seconds
        while True:
            self._advance(outgoing, lambda link, view: link.send(view, socket.MSG_NOSIGNAL))
            self._advance(incoming, socket.socket.recv_into)
            if not (outgoing or incoming):
                return
            if time.perf_counter() < spin_until:
                os.sched_yield()
                continue
            poll = select.poll()
            for peer in outgoing.keys() | incoming.keys():
                events = select.POLLOUT * (peer in outgoing) | select.POLLIN * (peer in incoming)
                poll.register(self._peers[peer], events)
            poll.poll()

    def _advance(self, transfers: _Transfers, move: Callable[[socket.socket, memoryview], int]) -> None:
        for peer, view in list(transfers.items()):
            try:
                moved = move(self._peers[peer], view)
            except BlockingIOError:
                continue
            except ConnectionError:
                moved = 0
            if moved == len(view):
                del transfers[peer]
            elif moved:
                transfers[peer] = view[moved:]
            else:
                raise LostPeerError(f"rank {peer} closed its connection")


def _connect(store: dist.Store, rank: int, size: int) -> dict[int, socket.socket]:
    """Each rank connects to the lower ranks and accepts connections from the higher ones."""
    peers: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as listener:
        name = f"hwspec-{secrets.token_hex(16)}"
        listener.bind(f"\0{name}")
        listener.listen(size)
        store.set(str(rank), name)
        for peer in range(rank):
            peers[peer] = socket.socket(socket.AF_UNIX)
            peers[peer].connect(b"\0" + store.get(str(peer)))
            peers[peer].sendall(_RANK.pack(rank))
        while len(peers) < size - 1:
            link, _ = listener.accept()
            _, user, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            if user == os.geteuid():  # any local user can connect, since an abstract address has no file permissions
                peers[_RANK.unpack(link.recv(_RANK.size, socket.MSG_WAITALL))[0]] = link
            else:
                link.close()
    for link in peers.values():
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
        link.setblocking(False)
    return peers
