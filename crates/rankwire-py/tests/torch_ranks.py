"""The ranks of test_torch.py. Usage: torchrun torch_ranks.py DEVICE SCENARIO..."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import rankwire
import rankwire.torch

DEVICE = sys.argv[1]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def numbers(*shape, dtype=torch.float32):
    """Each rank's, known to all."""
    generator = torch.Generator().manual_seed(sum(shape))
    drawn = torch.randint(0, 4, (dist.get_world_size(), *shape), generator=generator)
    return drawn.to(DEVICE, dtype)


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def reductions_match_gloo():
    gloo, me = dist.new_group(backend="gloo"), dist.get_rank()
    common = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    cases = [(dtype, op) for dtype in FLOATS for op in common]
    cases += [(dtype, op) for dtype in [*INTEGERS, torch.bool] for op in common + bitwise]
    for dtype, op in [*cases, (torch.complex64, ReduceOp.SUM)]:
        ours = numbers(3, 5, dtype=dtype)[me]
        theirs = ours.cpu().clone()
        dist.all_reduce(ours, op)
        dist.all_reduce(theirs, op, gloo)
        same(ours.cpu().tolist(), theirs.tolist())
    sparse = numbers(4, 4)[me].to_sparse()
    dist.all_reduce(sparse)
    same(sparse.to_dense(), numbers(4, 4).sum(0))


def collectives_match_the_model():
    me, size = dist.get_rank(), dist.get_world_size()
    for later, n in [(False, 6), (True, 6), (True, 300_000)]:

        def run(call, *arguments, later=later, **named):
            work = call(*arguments, **named, async_op=later)
            assert (work is not None) == later
            if work:
                assert work.wait() and work.get_future().wait() is not None

        parts, wide = numbers(2, n), numbers(size, n)
        run(dist.barrier)
        run(dist.broadcast, data := parts[me].clone().T, 1)
        same(data, parts[1].T)
        run(dist.all_reduce, data := parts[me] * size, ReduceOp.AVG)
        same(data, parts.sum(0))
        run(dist.reduce, data := parts[me].clone(), 1)
        same(data, parts.sum(0) if me == 1 else parts[me])
        run(dist.all_gather, listed := list(torch.zeros_like(parts)), parts[me])
        same(listed, list(parts))
        run(
            dist.all_gather,
            listed := [parts.new_zeros(rank) for rank in range(size)],
            parts[me, 0, :me],
        )
        same(listed, [parts[rank, 0, :rank] for rank in range(size)])
        data = torch.zeros_like(parts)
        data[me] = parts[me]
        run(dist.all_gather_into_tensor, data, data[me : me + 1])
        same(data, parts)
        run(dist.gather, parts[me], listed := list(0 * parts) if me == 1 else None, 1)
        same(listed, list(parts) if me == 1 else None)
        run(dist.scatter, data := 0 * parts[0], list(parts) if me == 1 else None, 1)
        same(data, parts[me])
        run(dist.reduce_scatter, data := 0 * wide[0, 0], list(wide[me]), ReduceOp.MAX)
        same(data, wide.amax(0)[me])
        run(
            dist.reduce_scatter,
            data := wide.new_zeros(me),
            [wide[me, 0, :rank] for rank in range(size)],
        )
        same(data, wide.sum(0)[0, :me])
        data = wide[me].clone()
        run(dist.reduce_scatter_tensor, data[me], data.view(-1))
        same(data[me], wide.sum(0)[me])
        run(dist.all_to_all, listed := list(0 * wide[0]), list(wide[me]))
        same(listed, list(wide[:, me]))
        run(dist.all_to_all_single, data := 0 * wide[0], wide[me])
        same(data, wide[:, me])
        rows = parts[me, :1].expand(sum(range(size)), n)
        run(
            dist.all_to_all_single,
            data := rows.new_zeros(me * size, n),
            rows,
            [me] * size,
            list(range(size)),
        )
        same(data, parts[:, 0].repeat_interleave(me, 0))
    dist.all_reduce_coalesced(listed := [parts[me].clone(), wide[me].clone()])
    same(listed, [parts.sum(0), wide.sum(0)])
    same(functional.all_reduce(parts[me], "sum", dist.group.WORLD) + 0, parts.sum(0))
    same(functional.all_gather_tensor(parts[me], 0, dist.group.WORLD) + 0, parts.flatten(0, 1))
    same(functional.reduce_scatter_tensor(wide[me], "sum", 0, dist.group.WORLD)[0], wide.sum(0)[me])


def objects_travel():
    me, size = dist.get_rank(), dist.get_world_size()
    values, found = [{"rank": "x" * rank} for rank in range(size)], [None] * size
    dist.all_gather_object(found, values[me])
    assert found == values
    dist.gather_object(values[me], found := [None] * size if me == 1 else None, 1)
    assert found == (values if me == 1 else None)
    dist.broadcast_object_list(found := [values[me]], 1)
    assert found == [values[1]]
    dist.scatter_object_list(found, values, 0)
    assert found == [values[me]]
    dist.send_object_list([me], (me + 1) % size)
    assert dist.recv_object_list(found, (me - 1) % size) == found[0] == (me - 1) % size


def messages_pass_collectives():
    me, size = dist.get_rank(), dist.get_world_size()
    parts, before, after = numbers(500_000), (me - 1) % size, (me + 1) % size
    found, total = 0 * parts[:2], parts[me].clone()
    # Rank 1 starts the sum only once it has a message that rank 0 sends after starting it.
    if me == 1:
        assert dist.recv(found[0], tag=7) == 0
    work = dist.all_reduce(total, async_op=True)
    if me == 0:
        assert not work.is_completed()
        dist.send(parts[0], 1, tag=7)
    work.wait()
    same(total, parts.sum(0))
    for work in dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, found[0], before),
            dist.P2POp(dist.irecv, found[1], after, tag=1),
            dist.P2POp(dist.isend, parts[me], before, tag=1),
            dist.P2POp(dist.isend, parts[me], after),
        ]
    ):
        assert work.wait(timedelta(seconds=60)) and work.is_completed()
    same(found, parts[[before, after]])


def groups_errors_and_timeouts():
    me, size = dist.get_rank(), dist.get_world_size()
    ends, data = dist.new_group([0, size - 1]), numbers(4)[me]
    if me in (0, size - 1):
        dist.all_reduce(data, group=ends)
        same(data, numbers(4)[[0, -1]].sum(0))
        dist.destroy_process_group(ends)
    mesh = init_device_mesh(DEVICE, (size, 1), mesh_dim_names=("across", "alone"))
    for name, total in (("across", size), ("alone", 1)):
        dist.all_reduce(one := data.new_ones(1), group=mesh.get_group(name))
        assert one.item() == total
    with pytest.raises(rankwire.Error, match="has a list of 1 tensors"):
        dist.all_gather([data.clone() for _ in range(size if me else 1)], data)
    work = dist.all_reduce(data[: 2 if me else 3], group=dist.new_group(), async_op=True)
    for wait in (work.wait, work.get_future().wait):
        with pytest.raises(RuntimeError, match=r"rank 0 called all_reduce\(3 x f32"):
            wait()
    hasty = dist.new_group(timeout=timedelta(seconds=0.2))
    if me == 0:
        started = time.monotonic()
        with pytest.raises(rankwire.Timeout, match="rank 0 timed out after waiting 200ms"):
            dist.barrier(hasty)
        assert time.monotonic() - started < 10
    dist.barrier()


class Model(nn.Module):
    """A transformer that learns to continue a pattern of tokens."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        layers = (nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)))


def losses_of(wrap, device):
    torch.manual_seed(dist.get_rank() if wrap.__name__ == "ddp" else 0)
    model = wrap(Model().to(device))
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9), []
    torch.manual_seed(100 + dist.get_rank())
    for _ in range(12):
        tokens = torch.randint(50, (8, 16)).to(device)
        loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), (3 * tokens + 1) % 50)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def training_matches_gloo():
    def train(group, fsdp_device):
        def ddp(model):
            return nn.parallel.DistributedDataParallel(
                model, process_group=group, bucket_cap_mb=0.01
            )

        def fsdp(model):
            for module in (*model.layers, model):
                fully_shard(module, mesh=DeviceMesh.from_group(group, fsdp_device))
            return model

        return losses_of(ddp, DEVICE), losses_of(fsdp, fsdp_device)

    # Gloo cannot reduce and scatter CUDA tensors in every release.
    ours, theirs = train(dist.group.WORLD, DEVICE), train(dist.new_group(backend="gloo"), "cpu")
    assert all(losses[-1] < losses[0] / 2 for losses in ours), ours
    torch.testing.assert_close(ours, theirs, rtol=1e-4 if DEVICE == "cpu" else 2e-3, atol=0)


def another_world_can_follow():
    me, size = dist.get_rank(), dist.get_world_size()
    for store in (None, dist.FileStore(os.environ["SUITE_STORE"], size)):
        dist.destroy_process_group()
        dist.init_process_group("rankwire", store=store, rank=me, world_size=size)
        dist.all_reduce(data := numbers(3)[me])
        same(data, numbers(3).sum(0))


def a_death_is_an_error():
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(rankwire.Error):
        dist.all_reduce(numbers(3)[0])


def exit_does_not_wait_for_a_call_that_nobody_answers():
    group = dist.new_group()
    if dist.get_rank() == 0:
        dist.all_reduce(numbers(3)[0], group=group, async_op=True)


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("rankwire", timeout=timedelta(seconds=90))
    for name in sys.argv[2:]:
        globals()[name]()
        print(f"{name} passed\n", end="", flush=True)
