import gc

import numpy as np
import pytest
import torch
from conftest import needs_cupy, on_ranks

import rankwire
from rankwire import Invalid, Refused


def test_arrays_share_a_buffer_and_keep_it_alive(xp):
    @on_ranks(xp)
    def _(world):
        buffer = world.alloc((100_000, 2), np.float32, xp.memory)
        data = xp.of(buffer)
        data += 1
        world.all_reduce(buffer)
        world.all_reduce(data[10:])
        assert buffer.shape == tuple(data.shape) == (100_000, 2)
        xp.same(xp.of(buffer)[9:11, 0], [world.size, world.size**2])
        del buffer
        gc.collect()
        xp.of(world.alloc(200_000, np.float32, xp.memory))[...] = -1
        xp.same(data[10:], world.size**2)


def test_a_buffer_grows_only_when_no_array_is_left(xp):
    @on_ranks(xp)
    def _(world):
        buffer = world.alloc(2 + world.rank, np.int64, xp.memory)
        xp.of(buffer)[...] = 5
        held = xp.of(buffer)[:1] if world.rank == 1 else None
        with pytest.raises(Invalid if world.rank == 1 else Refused, match="delete them first"):
            world.grow(buffer, 1 << 20)
        del held
        with pytest.raises(Invalid if world.rank == 0 else Refused, match='`memory` is "disk"'):
            world.alloc(1, memory=xp.memory if world.rank else "disk")
        world.grow(buffer, 1 << 20)
        assert len(buffer) == 1 << 20 and buffer.capacity >= 3 << 19
        world.all_reduce(buffer)
        xp.same(xp.of(buffer)[[0, 1, -1]], [5 * world.size, 5 * world.size, 0])


def test_a_buffer_can_have_a_type_of_torch():
    @on_ranks()
    def _(world):
        data = world.alloc(3, torch.bfloat16, " CPU ").torch().fill_(0.5)
        world.all_reduce(data)
        assert data.tolist() == [world.size / 2] * 3
        assert np.asarray(world.alloc((2, 2), torch.int32)).dtype == np.int32


def test_puts_and_gets_follow_their_signals(xp):
    @on_ranks(xp)
    def _(world):
        me, before, after = world.rank, (world.rank - 1) % world.size, (world.rank + 1) % world.size
        buffer, signals = world.alloc((4, 2), np.int64, xp.memory), world.signals(1)
        data = xp.of(buffer)
        buffer.put(np.array([[me, 7]]), after, 3)
        signals.signal(after, 0, 1)
        signals.wait(before, 0, 1)
        xp.same(data[3], [before, 7])
        got = xp.gappy(np.zeros((1, 2), np.int64))
        buffer.get(got, after, 3)
        xp.same(got, [[me, 7]])
        assert signals.value(before, 0) == 1 and all(buffer.peers)
        with pytest.raises(Invalid, match=r"has elements of f64, not \[i64; 2\]"):
            buffer.put(np.ones(2), after)
        world.barrier()


def test_calls_follow_the_current_stream(gpu):
    @on_ranks(gpu)
    def _(world):
        data = gpu(np.zeros(1 << 24, np.float32))
        gpu.same(data[-1], 0)
        for _ in range(3):
            with gpu.use(stream := gpu.new_stream()):
                data[...] = 0
                for _ in range(50):
                    data += 1
                world.all_reduce(data)
                data *= 2
                world.barrier(stream)
                gpu.same(data[::4099], 100 * world.size)
        world.synchronize()


def test_a_step_can_be_captured(gpu):
    @on_ranks(gpu)
    def _(world):
        data, stream = gpu.of(world.alloc(1000, np.int64, "gpu")), gpu.new_stream()

        def step():
            data.__iadd__(1)
            world.all_reduce(data)

        with gpu.use(stream):
            step()
            graph = world.capture(stream, step)
            graph.launch()
            graph.launch()
            size = world.size
            gpu.same(data, ((size + 1) * size + 1) * size)
        world.synchronize()


@needs_cupy
def test_a_kernel_can_signal():
    import cupy

    source = """extern "C" __global__ void ring(rankwire::Signals signals, int to) {
        signals.signal(to, 0, 9);
    }"""
    kernel = cupy.RawKernel(rankwire.CUDA_HEADER + source, "ring", ("--std=c++17",))
    kernel.compile()

    @on_ranks()
    def _(world):
        signals, to = world.signals(1), np.int32((world.rank + 1) % world.size)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            kernel((1,), (1,), (signals.for_kernel(stream), to))
        signals.wait((world.rank - 1) % world.size, 0, 9)
        assert signals.value((world.rank - 1) % world.size, 0) == 9
        world.quiesce()
