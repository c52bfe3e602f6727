import array
import math

import numpy as np
import pytest
import torch
from conftest import on_ranks

import rankwire
from rankwire import Collective, Invalid, Refused


def inputs(world, shape, dtype=np.float32):
    return np.random.default_rng(7).integers(1, 5, (world.size, *shape)).astype(dtype)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("n", [0, 3, 40_001])
def test_each_collective_matches_the_model(xp, n, gaps):
    make = xp.gappy if gaps else xp

    @on_ranks(xp)
    def _(world):
        me, last = world.rank, world.size - 1
        parts, wide = inputs(world, [n]), inputs(world, [world.size, n])
        blank, total = np.full(n, -1, np.float32), parts.sum(0)
        for name, source, before, rest, expected in [
            ("broadcast", None, parts[me], [last], parts[last]),
            ("broadcast", None, parts[me], [me == 1], parts[1]),
            ("all_reduce", None, parts[me], [], total),
            ("reduce", None, parts[me], [1, " MAX"], parts.max(0) if me == 1 else parts[me]),
            ("all_reduce_into", parts[me], blank, ["min"], parts.min(0)),
            ("reduce_into", parts[me], blank, [0], total if me == 0 else blank),
            ("reduce_scatter", wide[me], blank, ["product"], wide.prod(0)[me]),
            ("scan", parts[me], blank, [], parts[: me + 1].sum(0)),
            ("exclusive_scan", parts[me], blank, [], parts[:me].sum(0) if me else blank),
            ("all_gather", parts[me], wide[0], [], parts),
            ("gather", parts[me], wide[0], [last], parts if me == last else wide[0]),
            ("scatter", wide[me], blank, [1], wide[1, me]),
            ("all_to_all", wide[me], wide[0], [], wide[:, me]),
        ]:
            for started in (False, True):
                output = make(before)
                arguments = [*([] if source is None else [make(source)]), output, *rest]
                if started:
                    world.start(getattr(Collective, name)(*arguments)).wait()
                else:
                    getattr(world, name)(*arguments)
                xp.same(output, expected)


def test_counts_are_of_rows(xp):
    @on_ranks(xp)
    def _(world):
        me, counts = world.rank, list(range(world.size))
        blocks = [np.full((count, 3), count + 0.5) for count in counts]
        whole, output = np.concatenate(blocks), xp(np.zeros((sum(counts), 3)))
        world.all_gather_varying(xp(blocks[me]), output, np.array(counts))
        xp.same(output, whole)
        output = xp(0 * whole) if me == 1 else None
        world.gather_varying(xp(blocks[me]), output, counts if me == 1 else None, 1)
        own = xp(0 * blocks[me])
        world.scatter_varying(output, counts if me == 1 else None, own, 1)
        xp.same(own, blocks[me])

        expected = np.concatenate([blocks[me] + sender for sender in counts])
        output = xp(0 * expected)
        world.all_to_all_varying(xp(whole + me), counts, output, [me] * world.size)
        xp.same(output, expected)
        buffer = world.alloc((0, 3), np.float64, xp.memory)
        assert world.migrate(xp(whole + me), counts, buffer) == (buffer, [me] * world.size)
        xp.same(xp.of(buffer), expected)
        if xp.memory == "host":
            xp.same(world.migrate(xp(whole + me), counts)[0], expected)


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
)
def test_sums_of_each_type(xp, dtype):
    @on_ranks(xp)
    def _(world):
        parts = (inputs(world, [2, 5], int) - 1).astype(dtype)
        data = xp(parts[world.rank])
        world.all_reduce(data)
        assert xp.read(data).tobytes() == parts.sum(0, dtype=dtype).tobytes()


def test_ranks_may_differ_in_framework_and_memory_order():
    @on_ranks()
    def _(world):
        parts = inputs(world, [4, 5])
        own = parts[world.rank].copy()
        own = [np.asfortranarray(own), torch.tensor(own, requires_grad=True), own][world.rank % 3]
        world.all_reduce(own)
        assert own.tolist() == parts.sum(0).tolist()
        plain = array.array("i", [world.rank])
        world.all_reduce(plain, "bit or")
        assert plain[0] == np.bitwise_or.reduce(range(world.size))
        conjugate, brain = torch.tensor([1j]).conj(), torch.ones(3, dtype=torch.bfloat16)
        world.batch([Collective.all_reduce(conjugate), Collective.all_reduce(brain)])
        assert conjugate.tolist() == [-1j * world.size] and brain.tolist() == [world.size] * 3


def test_structs_locations_and_functions():
    @on_ranks()
    def _(world):
        atoms = np.zeros(2, [("id", "i4"), ("x", "f8", 3)])
        atoms["id"] = world.rank
        world.broadcast(atoms, 1)
        assert atoms["id"].tolist() == [1, 1]
        least = np.array([(abs(world.rank - 1), world.rank)], rankwire.located("f8"))
        world.all_reduce(least, "min")
        assert least.tolist() == [(0, 1)]
        for n in (1, 50_000):
            digits = np.full(n, world.rank + 1)
            world.all_reduce(digits, lambda left, right: 10 * left + right)
            assert set(digits) == {int("".join(str(rank + 1) for rank in range(world.size)))}
        with pytest.raises((ZeroDivisionError, rankwire.Error)) as raised:
            world.all_reduce(np.ones(1), lambda left, right: 1 // 0)
        assert raised.type is ZeroDivisionError or "reduction" in str(raised.value)


def test_objects_travel_as_values():
    @on_ranks()
    def _(world):
        me, ranks = world.rank, range(world.size)
        assert world.all_gather_value({me: "x" * me}) == [{rank: "x" * rank} for rank in ranks]
        assert world.all_to_all_values([(me, to) for to in ranks]) == [(r, me) for r in ranks]
        assert world.broadcast_value(bytes(300_000) if me == 1 else None, me == 1) == bytes(300_000)
        with pytest.raises(Refused if me else Invalid, match="`value` cannot be used.*pickle"):
            world.all_gather_value(me or (lambda: 0))
        assert world.broadcast_value(me, 0) == 0


def test_requests_batches_arrays_and_exact_sums(xp):
    @on_ranks(xp)
    def _(world):
        size, data, other = world.size, xp.gappy(np.ones(5)), xp([world.rank])
        request = world.plan(Collective.all_reduce(data))
        xp.same(data, 1)
        for step in range(3):
            data[...] = step
            request.start()
            while not request.test():
                pass
            request.wait()
            xp.same(data, step * size)
        request.run()
        world.batch([Collective.all_reduce(data, "average"), Collective.broadcast(other, 1)])
        xp.same(data, 2 * size * size)
        xp.same(other, [1])
        world.start(Collective.all_reduce(xp(np.ones(100_000))))
        arrays = [xp([world.rank, index]) for index in range(2)]
        world.all_reduce_arrays(arrays)
        xp.same(arrays[1], [size * (size - 1), size])
        arrays[1] += world.rank
        world.broadcast_arrays(arrays, (1, 1))
        xp.same(arrays[0], [size * (size - 1) + 1, size + 1])
        terms = np.random.default_rng(3).normal(size=(size, 99)) * 10.0 ** np.arange(99)
        assert world.exact_sum(xp.gappy(terms[world.rank])) == math.fsum(terms.flat)
        assert world.exact_dot(xp([2, 3], "f4"), xp([5, 7], "f4")) == 31 * size
        world.quiesce()


def read_only():
    data = np.ones(2)
    data.flags.writeable = False
    return data


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.all_reduce(read_only()), "`data` is read-only"),
        (lambda w: w.all_reduce(b"0123456789abcdef"), "`data` is read-only"),
        (lambda w: w.all_reduce(torch.ones(1).double().expand(2)), "`data` is read-only"),
        (lambda w: w.all_reduce([1.0, 2.0]), "`data` is a list, not an array"),
        (lambda w: w.all_reduce(np.array([None, None])), "holds Python objects"),
        (lambda w: w.all_reduce(torch.ones(2, device="meta")), "has no address"),
        (lambda w: w.all_reduce(np.ones(2), "summ"), 'is "summ", but must be one of sum, max'),
        (lambda w: w.all_reduce(np.ones(2), 3), "`op` is a int, not a name or a function"),
        (lambda w: w.all_reduce(np.ones(2, ">f8")), "does not apply"),
        (lambda w: w.all_reduce_into(np.ones(2), np.ones(2, "f4")), "has elements of f32, not f64"),
        (lambda w: w.all_reduce_into((a := np.ones(3))[1:], a[:2]), "`output` overlaps `input`"),
        (lambda w: w.all_reduce_into(np.ones(2), None), "`output` has 0 elements"),
        (lambda w: w.broadcast(np.ones(2), -1), "`root` cannot be used"),
        (lambda w: w.exact_sum(np.ones(2, int)), "exact sums are of f32 or f64"),
    ],
)
def test_bad_input_on_one_rank_is_an_error_on_all(call, message):
    @on_ranks()
    def _(world):
        data = np.ones(2)
        with pytest.raises(Invalid if world.rank == 1 else Refused, match=message):
            call(world) if world.rank == 1 else world.all_reduce(data)
        world.all_reduce_into(read_only(), data)
        assert data.tolist() == [world.size] * 2


def test_a_mismatch_names_both_ranks():
    @on_ranks()
    def _(world):
        with pytest.raises(rankwire.Mismatch, match="2 x f32.*2 x i32") as raised:
            world.all_reduce(np.ones(2, "i4" if world.rank == 1 else "f4"))
        assert raised.value.ranks == (0, 1)
