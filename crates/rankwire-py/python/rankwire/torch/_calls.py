"""torch's collectives as blocking calls on a group. Lists of tensors travel end to end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from .._native import Collective, Group

Tensors = list[torch.Tensor]

NAMES: dict[Any, Any] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "average",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "bit_and",
    ReduceOp.BOR: "bit_or",
    ReduceOp.BXOR: "bit_xor",
}
# Few enough for the stage of any group on one host.
BATCH = 16


def prepared(op: Any, tensors: Tensors, in_place: bool) -> tuple[Any, Tensors]:
    """rankwire's name for `op`, and what to reduce. It refuses a name that it does not know."""
    if (kind := op.op) != ReduceOp.PREMUL_SUM:
        return NAMES.get(kind) or str(kind), tensors
    factor = op.__getstate__()[1]
    return "sum", [t.detach().mul_(factor) if in_place else t.detach() * factor for t in tensors]


def apart(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A copy of `tensor` if it may be a view of the `other`."""
    is_view = tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    return tensor.detach().clone() if is_view else tensor


def sizes(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def check_list(group: Group, tensors: Tensors) -> None:
    if len(tensors) != group.size:
        group._refuse(f"has a list of {len(tensors)} tensors for {group.size} ranks")
    if len({(tensor.dtype, tensor.device) for tensor in tensors}) > 1:
        group._refuse("has a list of tensors that differ in type or device")


def joined(group: Group, tensors: Tensors) -> torch.Tensor:
    check_list(group, tensors)
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def room_for(group: Group, tensors: Tensors) -> torch.Tensor:
    check_list(group, tensors)
    return tensors[0].new_empty(sum(sizes(tensors)))


def deal(flat: torch.Tensor, tensors: Tensors) -> None:
    for tensor, part in zip(tensors, flat.split(sizes(tensors)), strict=True):
        tensor.detach().copy_(part.view(tensor.shape))


def broadcast(group: Group, tensors: Tensors, root: int, root_tensor: int) -> None:
    if len(tensors) == 1:
        group.broadcast(tensors[0], root)
    else:
        group.broadcast_arrays(tensors, (root, root_tensor))


def all_reduce(group: Group, tensors: Tensors, op: Any) -> None:
    name, tensors = prepared(op, tensors, in_place=True)
    if len(tensors) != 1:
        group.all_reduce_arrays(tensors, name)
    elif tensors[0].is_sparse and name == "sum":
        first, *others = group.all_gather_value(tensors[0].detach().coalesce().cpu())
        tensors[0].detach_().copy_(sum(others, first).coalesce())
    else:
        group.all_reduce(tensors[0], name)


def all_reduce_each(group: Group, tensors: Tensors, op: Any) -> None:
    name, tensors = prepared(op, tensors, in_place=True)
    for start in range(0, len(tensors), BATCH):
        group.batch([Collective.all_reduce(t, name) for t in tensors[start : start + BATCH]])


def reduce(group: Group, tensor: torch.Tensor, root: int, op: Any) -> None:
    name, [terms] = prepared(op, [tensor], in_place=group.rank == root)
    group.reduce(terms, root, name)


def reduce_scatter(group: Group, output: torch.Tensor, inputs: Tensors, op: Any) -> None:
    name, inputs = prepared(op, inputs, in_place=False)
    if len(set(sizes(inputs))) == 1:
        terms = inputs[0] if len(inputs) == 1 else joined(group, inputs)
        reduced = apart(output, terms)
        group.reduce_scatter(terms, reduced, name)
        if reduced is not output:
            output.detach().copy_(reduced)
        return
    check_list(group, inputs)
    for root, part in enumerate(inputs):
        group.reduce_into(apart(part, output), output if root == group.rank else None, root, name)


def all_gather(group: Group, outputs: Tensors, part: torch.Tensor) -> None:
    flat = room_for(group, outputs)
    group.all_gather_varying(part.reshape(-1), flat, sizes(outputs))
    deal(flat, outputs)


def gather(group: Group, outputs: Tensors, part: torch.Tensor, root: int) -> None:
    flat = room_for(group, outputs) if outputs else None
    group.gather_varying(part.reshape(-1), flat, sizes(outputs), root)
    if flat is not None:
        deal(flat, outputs)


def scatter(group: Group, output: torch.Tensor, inputs: Tensors, root: int) -> None:
    group.scatter(joined(group, inputs) if inputs else None, output, root)


def all_to_all(group: Group, outputs: Tensors, inputs: Tensors) -> None:
    flat = room_for(group, outputs)
    group.all_to_all_varying(joined(group, inputs), sizes(inputs), flat, sizes(outputs))
    deal(flat, outputs)


def all_to_all_single(
    group: Group,
    output: torch.Tensor,
    parts: torch.Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
) -> None:
    """A rank cannot know whether the others give splits, so it always takes the varying form."""

    def counts(name: str, tensor: torch.Tensor, rows: Sequence[int]) -> list[int]:
        rows = rows or [len(tensor) // group.size] * group.size
        if sum(rows) != len(tensor):
            group._refuse(f"has {name} splits of {list(rows)} for {len(tensor)} rows")
        return [count * tensor.shape[1:].numel() for count in rows]

    send_counts = counts("input", parts, input_rows)
    receive_counts = counts("output", output, output_rows)
    flat = output.view(-1) if output.is_contiguous() else output.new_empty(output.numel())
    sent = apart(parts, output).reshape(-1)
    group.all_to_all_varying(sent, send_counts, flat, receive_counts)
    if not output.is_contiguous():
        deal(flat, [output])
