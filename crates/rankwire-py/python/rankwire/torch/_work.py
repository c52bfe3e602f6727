"""The `Work` of a process group's calls, and the thread that makes the asynchronous ones."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Invalid, Timeout
from .._native import Group, Sending
from .._world import thread_enders

Tensors = list[torch.Tensor]
NO_TIMEOUT = timedelta(0)


def future_of(tensors: Tensors) -> torch.futures.Future[Any]:
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return torch.futures.Future(devices=list(devices))


class Done(dist.Work):
    """A call that has been made. On a GPU it is in the order of the stream that was current."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.tensors = tensors

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        return None

    def result(self) -> Tensors:
        return self.tensors

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> torch.futures.Future[Any]:
        self.wait()
        future = future_of(self.tensors)
        future.set_result(self.tensors)
        return future


class Sent(Done):
    def __init__(self, tensors: Tensors, sending: Sending) -> None:
        super().__init__(tensors)
        self.sending = sending

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        self.sending.wait()
        return True

    def is_completed(self) -> bool:
        return self.sending.test()


class Awaited(Done):
    """A receive. With no `source`, it takes the first message that is there when it is asked."""

    def __init__(self, tensors: Tensors, group: Group, source: int | None, tag: int) -> None:
        super().__init__(tensors)
        self.group, self.source, self.tag = group, source, tag
        self.receiving = None if source is None else group.start_receive(tensors[0], source, tag)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if timeout and not poll(self.has_arrived, timeout):
            raise Timeout(f"no message with tag {self.tag} came within {timeout}")
        if not self.receiving:
            self.source, _ = self.group.probe(None, self.tag)
            self.receiving = self.group.start_receive(self.tensors[0], self.source, self.tag)
        self.receiving.wait()
        return True

    def has_arrived(self) -> bool:
        if self.receiving:
            return self.receiving.test()
        return self.group.try_probe(None, self.tag) is not None

    def is_completed(self) -> bool:
        return self.has_arrived() and self.wait()

    def _source_rank(self) -> int:
        return -1 if self.source is None else self.source

    source_rank = _source_rank


def poll(is_over: Callable[[], bool], timeout: timedelta) -> bool:
    deadline = time.monotonic() + timeout.total_seconds()
    while not (over := is_over()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return over


class Queued(Done):
    """A call that a `Worker` makes. On a GPU it runs on a `side` stream, beside later work."""

    def __init__(self, tensors: Tensors, call: Callable[[], object], side: Any) -> None:
        super().__init__(tensors)
        self.call, self.side = call, side
        self.ready = side and torch.cuda.current_stream(side.device).record_event()
        self.end: Any = None
        self.error: Exception | None = None
        self.future = future_of(tensors)
        self.is_made = threading.Event()

    def make(self) -> None:
        with torch.cuda.stream(self.side) if self.side else nullcontext(), torch.no_grad():
            try:
                if self.side:
                    self.side.wait_event(self.ready)
                self.call()
                self.end = self.side and self.side.record_event()
            except Exception as error:  # noqa: BLE001 - whoever waits raises it
                self.error = error
            del self.call
            self.is_made.set()
            if self.error:
                self.future.set_exception(self.error)
            else:
                self.future.set_result(self.tensors)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if not self.is_made.wait(timeout.total_seconds() or None):
            raise Timeout(f"the call was not over within {timeout}")
        if self.error:
            raise self.error
        if self.end:
            torch.cuda.current_stream(self.side.device).wait_event(self.end)
        return True

    def is_completed(self) -> bool:
        return self.is_made.is_set() and (not self.end or self.end.query())

    def exception(self) -> Exception | None:
        return self.error

    def get_future(self) -> torch.futures.Future[Any]:
        # C++ sees an exception only if a callback has raised it.
        return self.future.then(lambda done: done.value())


class Worker:
    """Makes a group's asynchronous calls in order."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[Queued | None] = queue.SimpleQueue()
        self.last: threading.Event | None = None
        self.sides: dict[torch.device, Any] = {}
        self.thread = threading.Thread(target=self.work, name="rankwire-work", daemon=True)
        self.thread.start()
        thread_enders.add(self.close)

    def work(self) -> None:
        while queued := self.calls.get():
            queued.make()
            del queued

    def start(self, tensors: Tensors, call: Callable[[], object], used: Tensors) -> Queued:
        if not self.thread.is_alive():
            raise Invalid("the process group has been destroyed, or is that of a parent process")
        side = None
        if on_gpu := [tensor for tensor in used if tensor.is_cuda]:
            device = on_gpu[0].device
            side = self.sides[device] = self.sides.get(device) or torch.cuda.Stream(device, -1)
            for tensor in on_gpu:
                # Or torch could give its memory out again before the side stream has used it.
                (tensor._values() if tensor.is_sparse else tensor).record_stream(side)
        queued = Queued(tensors, call, side)
        self.last = queued.is_made
        self.calls.put(queued)
        return queued

    def catch_up(self) -> None:
        if last := self.last:
            last.wait()
            self.last = None

    def close(self) -> None:
        thread_enders.discard(self.close)
        self.calls.put(None)
        self.thread.join()
