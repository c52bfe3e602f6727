"""Heat flow on a periodic square, checked against NumPy alone. Run it by itself, or as in

rankwire run -n 4 -- python heat.py
"""

import numpy as np

import rankwire

SIZE, STEPS = 120, 50
world = rankwire.join()
grid = world.grid([0, 0], periodic=True)
whole = np.random.default_rng(1).random((SIZE, SIZE))
mine = grid.block(whole.shape)
halo = grid.halo(whole[mine].shape)
u = world.alloc(int(np.prod(halo.shape))).numpy().reshape(halo.shape)
u[1:-1, 1:-1] = whole[mine]

for _ in range(STEPS):
    halo.exchange(u)
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
heat = world.exact_sum(u[1:-1, 1:-1])

for _ in range(STEPS):
    whole = sum((np.roll(whole, step, axis) for axis in (0, 1) for step in (1, -1)), 0 * whole) / 4
assert np.array_equal(u[1:-1, 1:-1], whole[mine])
if world.rank == 0:
    print(f"{world.size} ranks on a grid of {grid.extents}: the total heat is {heat!r}")
