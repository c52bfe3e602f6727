"""Carries rankwire's bytes between hosts on torch's own Gloo.

Gloo can only be waited for, not asked. So one thread starts the transfers in order, and each *lane*
of transfers that finish in order has a thread that waits for them.
"""

import ctypes
import queue
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._native import Transfers

# Gloo closes all its connections when a wait times out. rankwire has timeouts of its own.
FOR_EVER = timedelta(days=3650)
IDLE_SECONDS = 1

Lane = tuple[bool, int | None, int]


def as_tensor(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


class GlooCarrier:
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.rank, self.size = rank, size
        self.transfers = Transfers()
        self.lanes: dict[Lane, queue.SimpleQueue[tuple[int, Any]]] = {}
        self.lock = threading.Condition()
        self.unfinished: set[int] = set()
        self.starter = threading.Thread(target=self.start_all, name="rankwire-gloo", daemon=True)
        self.starter.start()

    def start_all(self) -> None:
        while order := self.transfers.take():
            number, sends, peer, tag, address, size = order
            try:
                tensors = [as_tensor(address, size)]
                if peer is None:
                    work = self.gloo.recv_anysource(tensors, tag)
                else:
                    work = (self.gloo.send if sends else self.gloo.recv)(tensors, peer, tag)
            except RuntimeError as error:
                self.finish(number, str(error))
                continue
            with self.lock:
                if (lane := (sends, peer, tag)) not in self.lanes:
                    self.lanes[lane] = queue.SimpleQueue()
                    threading.Thread(target=self.wait_for_all, args=[lane], daemon=True).start()
                self.lanes[lane].put((number, work))
                self.unfinished.add(number)
            del work, tensors

    def wait_for_all(self, lane: Lane) -> None:
        started = self.lanes[lane]
        while True:
            try:
                number, work = started.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self.lock:
                    if started.empty():
                        del self.lanes[lane]
                        return
                continue
            problem = None
            try:
                work.wait(FOR_EVER)
            except RuntimeError as error:
                problem = str(error)
            del work
            self.finish(number, problem)

    def finish(self, number: int, problem: str | None) -> None:
        with self.lock:
            self.unfinished.discard(number)
            self.lock.notify_all()
        self.transfers.finish(number, problem)

    def all_gather(self, own: bytes) -> bytes:
        parts = torch.empty(self.size, len(own), dtype=torch.uint8)
        part = torch.frombuffer(bytearray(own), dtype=torch.uint8)
        self.gloo.allgather([list(parts)], [part]).wait()
        return parts.numpy().tobytes()

    def close(self, is_receiving: bool) -> None:
        """Gloo cannot cancel a receive, so each process sends the next one a byte for it."""
        self.starter.join()
        sent = self.gloo.send([torch.zeros(1, dtype=torch.uint8)], (self.rank + 1) % self.size, 0)
        if not is_receiving:
            self.gloo.recv_anysource([torch.zeros(1, dtype=torch.uint8)], 0).wait()
        sent.wait()
        with self.lock:
            self.lock.wait_for(lambda: not self.unfinished)
        self.gloo.barrier().wait()

    def abandon(self) -> None:
        """After a failure. A thread that came out of Gloo while Python exits would abort it."""
        self.starter.join()
        # No message has this tag, so the wait times out, and that closes all connections.
        with suppress(RuntimeError):
            self.gloo.recv_anysource([torch.zeros(1)], 1 << 16).wait(timedelta(milliseconds=1))
        with self.lock:
            self.lock.wait_for(lambda: not self.unfinished, IDLE_SECONDS)
