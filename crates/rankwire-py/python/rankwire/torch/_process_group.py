"""The methods that torch calls on a process group. Some have an older name too."""

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .._native import Group
from . import _calls as calls
from ._work import Awaited, Done, Sent, Tensors, Worker
from ._world import World

# torch's stubs have overloads that no override can match.
Base: Any = object if TYPE_CHECKING else dist.ProcessGroup
TAGS = 1 << 32


class ProcessGroup(Base):  # type: ignore[misc]
    """A torch process group on rankwire. `init_process_group` and `new_group` make them."""

    supports_coalescing = supports_splitting = False

    def __init__(
        self, world: World, ranks: list[int], timeout: timedelta, owns_world: bool
    ) -> None:
        super().__init__(ranks.index(world.group.rank), len(ranks))
        self._world = world if owns_world else None
        # Messages have a group of their own, so that they never wait behind a collective.
        self._group, self._mail = world.group.part(ranks), world.group.part(ranks)
        self._worker = Worker()
        self._name = self._description = ""
        self.set_timeout(timeout)

    def _run(
        self, opts: Any, outputs: Tensors, inputs: Tensors, call: Callable[..., object], *rest: Any
    ) -> Done:
        """`call` is given the group and the `rest`."""
        if getattr(opts, "asyncOp", True):
            return self._worker.start(outputs, lambda: call(self._group, *rest), outputs + inputs)
        self._worker.catch_up()
        call(self._group, *rest)
        return Done(outputs)

    def _run_each(
        self,
        opts: Any,
        outputs: list[Any],
        inputs: list[Any],
        call: Callable[..., object],
        *rest: Any,
    ) -> Done:
        """As `_run`, for each pair of an output and an input, which may be lists of tensors."""

        def each(group: Group) -> None:
            for output, part in zip(outputs, inputs, strict=True):
                call(group, output, part, *rest)

        return self._run(opts, flattened(outputs), flattened(inputs), each)

    def barrier(self, opts: Any = None) -> Done:
        return self._run(opts, [], [], Group.quiesce)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Done:
        root = (opts.rootRank, opts.rootTensor) if opts else (0, 0)
        return self._run(opts, tensors, [], calls.broadcast, tensors, *root)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Done:
        return self._run(opts, tensors, [], calls.all_reduce, tensors, op_of(opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Done:
        return self._run(opts, tensors, [], calls.all_reduce_each, tensors, op_of(opts))

    def reduce(self, tensors: Tensors, opts: Any) -> Done:
        return self._run(opts, tensors, [], calls.reduce, tensors[0], opts.rootRank, op_of(opts))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Done:
        return self._run_each(opts, outputs, inputs, calls.all_gather)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Done:
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, output: torch.Tensor, part: torch.Tensor, opts: Any = None) -> Done:
        return self._run(opts, [output], [part], Group.all_gather, part, output)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Done:
        return self._run_each(
            opts, outputs, inputs, lambda group, output, part: group.all_gather(part, output)
        )

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Done:
        return self._run_each(opts, outputs, inputs, calls.reduce_scatter, op_of(opts))

    def reduce_scatter_single(
        self, output: torch.Tensor, parts: torch.Tensor, opts: Any = None
    ) -> Done:
        return self.reduce_scatter([output], [[parts]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Done:
        return self.reduce_scatter(outputs, [[parts] for parts in inputs], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Done:
        return self._run_each(opts, outputs or [[]], inputs, calls.gather, opts.rootRank)

    def gather_single(self, output: torch.Tensor, part: torch.Tensor, opts: Any) -> Done:
        own = output if self.rank() == opts.rootRank else None
        return self._run(opts, [output], [part], Group.gather, part, own, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Done:
        return self._run_each(opts, outputs, inputs or [[]], calls.scatter, opts.rootRank)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Done:
        return self._run(opts, outputs, inputs, calls.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        parts: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Done:
        arguments = output, parts, output_rows, input_rows
        return self._run(opts, [output], [parts], calls.all_to_all_single, *arguments)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, to: int, tag: int) -> Done:
        return Sent(tensors, self._mail.start_send(tensors[0], to, tag % TAGS))

    def recv(self, tensors: Tensors, source: int, tag: int) -> Done:
        return Awaited(tensors, self._mail, source, tag % TAGS)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Done:
        return Awaited(tensors, self._mail, None, tag % TAGS)

    def set_timeout(self, timeout: timedelta) -> None:
        for group in (self._group, self._mail):
            group.set_timeout(timeout.total_seconds())

    def shutdown(self) -> None:
        self._worker.close()
        self._group.close()
        self._mail.close()
        if self._world:
            self._world.close()

    def _get_backend(self, _device: object) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        return "rankwire"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def op_of(opts: Any) -> Any:
    return opts.reduceOp if opts else dist.ReduceOp(dist.ReduceOp.SUM)


def flattened(entries: list[Any]) -> Tensors:
    return [t for entry in entries for t in (entry if isinstance(entry, list) else [entry])]
