"""Solves for the heat in a rod by conjugate gradients with mpi4py, and prints what it finds."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
setup = world.bcast({"cells": 301, "solves": 5} if world.rank == 0 else None)
counts = [len(part) for part in np.array_split(range(setup["cells"]), world.size)]
source = np.empty(counts[world.rank])
whole = np.sin(np.arange(setup["cells"]) ** 2) + 1
world.Scatterv([whole, counts] if world.rank == 0 else None, source)
first = sum(world.allgather(len(source))[: world.rank])


def dot(a, b):
    total = np.array([a @ b])
    world.Allreduce(MPI.IN_PLACE, total)
    return total[0]


def conduct(part):
    rod = np.zeros(setup["cells"] + 2)
    world.Allgatherv(part, [rod[1:-1], counts])
    return -np.diff(rod[first : first + len(part) + 2], 2)


for _ in range(setup["solves"]):
    heat, residual, direction = np.zeros_like(source), source.copy(), source.copy()
    norm = dot(residual, residual)
    for _ in range(400):
        flux = conduct(direction)
        step = norm / dot(direction, flux)
        heat += step * direction
        residual -= step * flux
        norm, last = dot(residual, residual), norm
        direction = residual + norm / last * direction

assert np.allclose(conduct(heat), source)
peak = world.gather(heat.max())
energy = dot(heat, source)
if world.rank == 0:
    print(f"energy {energy:.9e} peak {max(peak):.9e}")
