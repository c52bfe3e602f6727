import numpy as np
import pytest
from conftest import on_ranks

from rankwire import Invalid, Refused, Strided


def ring(world):
    return (world.rank - 1) % world.size, (world.rank + 1) % world.size


def test_messages(xp):
    @on_ranks(xp)
    def _(world):
        (before, after), data = ring(world), xp.gappy(np.zeros((2, 3)))
        world.send(xp.gappy(np.full((2, 3), 1.0 * world.rank)), after, tag=4)
        assert world.probe(tag=4) == (before, 6) and world.try_probe(tag=5) is None
        world.receive(data, before, tag=4)
        xp.same(data, before)
        receiving = world.start_receive(data, after)
        world.start_send(data + 10, before).wait()
        receiving.wait()
        assert receiving.test()
        xp.same(data, world.rank + 10)
        world.send_receive(data + 10, after, data, before)
        xp.same(data, before + 20)
        world.quiesce()


@pytest.mark.parametrize("gaps", [False, True])
def test_a_channel_leaves_the_rest_of_its_array_alone(xp, gaps):
    @on_ranks(xp)
    def _(world):
        before, after = ring(world)
        source = xp(np.arange(8) + 100 * world.rank)
        target = (xp.gappy if gaps else xp)(np.zeros(8, int))
        sender = world.sender(after, source, Strided(0, 2, 2, 4))
        receiver = world.receiver(before, target, np.s_[1::2])
        for step in range(2):
            receiver.start(target)
            target[::2] = -step
            sender.start(source + step)
            receiver.wait()
            sender.wait()
            xp.same(target[1::2], np.array([0, 1, 4, 5]) + 100 * before + step)
            xp.same(target[::2], -step)
        with pytest.raises(Invalid, match=r"elements of f64, not i64.*test_api_neighbours.py:\d+"):
            sender.start(xp(np.zeros(8)))
        world.quiesce()


def test_a_hub_collects_and_replies(xp):
    @on_ranks(xp)
    def _(world):
        if world.rank == 0:
            data, senders = xp.gappy(np.zeros(2 * world.size)), range(1, world.size)
            hub = world.hub([(rank, 2 * rank, 2 * rank + 2) for rank in senders], data)
            hub.start(data)
            while arrived := hub.next():
                data[arrived[1] : arrived[2]] *= 10
            hub.reply(data)
        else:
            data = xp([world.rank, 0.5])
            sender, receiver = world.sender(0, data), world.receiver(0, data, tag=1)
            sender.start(data)
            receiver.start(data)
            receiver.wait()
            xp.same(data, [10 * world.rank, 5])
        world.quiesce()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("layout", ["C", "F", "gaps"])
def test_cartesian_halos_match_a_padded_array(xp, order, layout):
    @on_ranks(xp)
    def _(world):
        whole = np.arange(13 * 7 * 2.0).reshape(13, 7, 2)
        grid = world.grid([0, 1], periodic=True)
        rows, _ = mine = grid.block([13, 7])
        expected = np.pad(whole, [(2, 2), (1, 1), (0, 0)], "wrap")[rows.start : rows.stop + 4]
        halo = grid.halo(whole[mine].shape[:2], [2, 1], corners=True, order=order)
        blank = np.full_like(expected, -1)
        blank[2:-2, 1:-1] = whole[mine]
        make = xp.gappy if layout == "gaps" else lambda a: xp(np.asarray(a, order=layout))
        vectors, numbers = make(blank), make(blank[..., 0].astype("i4"))
        halo.exchange(vectors, numbers)
        xp.same(vectors, expected)
        xp.same(numbers, expected[..., 0])

        vectors = make(blank)
        halo.start(vectors)
        vectors[2:-2, 1:-1] = expected[2:-2, 1:-1] = -5
        halo.finish()
        xp.same(vectors, expected)
        with pytest.raises((Invalid, Refused), match="but the halo is for"):
            halo.exchange(xp(np.zeros(halo.shape[::-1] if world.rank else (1, 1))))


def test_an_indexed_halo_shifts_and_adds_back(xp):
    @on_ranks(xp)
    def _(world):
        me, (before, after) = world.rank, ring(world)
        halo = world.indexed_halo([me], xp([before]))
        halo.rebuild(np.array([me]), [after])
        positions = xp([[me, 1.0, 2], [0, 0, 0]])
        halo.exchange((positions, xp([[0.5, 0, 0]])))
        xp.same(positions[1], [after + 0.5, 1, 2])
        halo.add_back(positions)
        xp.same(positions[0], [2 * me + 0.5, 2, 4])
        with pytest.raises(Invalid, match="cannot be added to"):
            halo.add_back(xp([1, 2], "i1"))
        with pytest.raises(Invalid, match="`owned` must be a list of integers"):
            world.indexed_halo([-1], [])


def test_grids_and_scopes():
    @on_ranks()
    def _(world):
        me, size = world.rank, world.size
        grid = world.grid([size, 1], [False, True], map=lambda at: size - 1 - at[0])
        assert grid.coordinates == (size - 1 - me, 0) and grid.rank_at(grid.coordinates) == me
        assert grid.neighbour([1, 0]) == (me - 1 if me else None)
        assert grid.sub([0]).group.rank == size - 1 - me
        assert grid.paths().toward([0, 1]) == ("same host", None)
        assert len(set(world.all_gather_value(grid.random(1).bits()))) == size
        data = np.array([me])
        grid.with_local_sums().all_reduce(data)
        assert data == me
        sender, receiver = grid.sender([1, 0], data), grid.receiver([-1, 0], data)
        sender.start(data)
        receiver.start(data)
        receiver.wait()
        assert data == min(me + 1, size - 1)
        with pytest.raises(KeyError):
            world.grid([size], map={}.__getitem__)

        assert world.split(me % 2, -me).world_ranks == list(range(me % 2, size, 2))[::-1]
        leaders = world.leaders(0)
        assert leaders.is_member == (me == 0) and leaders.broadcast_value(me, 0) == me
        with world.this_host() as host:
            assert host.size == size
        with pytest.raises(Invalid, match="has been closed"):
            host.barrier()
