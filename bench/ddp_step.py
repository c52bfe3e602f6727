"""Times a training step of DistributedDataParallel on rankwire and on Gloo, in turn.

Usage: torchrun --nproc-per-node 2 bench/ddp_step.py cpu|cuda
"""

import sys
import time
from contextlib import nullcontext
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import rankwire.torch  # noqa: F401

DEVICE, STEPS, ROUNDS = sys.argv[1], 10, 5


def step_ms(model: Any, tokens: torch.Tensor, communicates: bool) -> float:
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    dist.barrier()
    start = time.perf_counter()
    with nullcontext() if communicates else model.no_sync():
        for _ in range(STEPS):
            optimiser.zero_grad()
            loss = model(tokens).square().mean()
            loss.backward()
            optimiser.step()
    loss.item()
    return (time.perf_counter() - start) / STEPS * 1e3


dist.init_process_group("rankwire")
groups = {"rankwire": None, "gloo": dist.new_group(backend="gloo"), "no communication": None}
models, times = {}, {name: list[float]() for name in groups}
for name, group in groups.items():
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
    network = nn.Sequential(nn.Embedding(1000, 256), *layers).to(DEVICE)
    models[name] = nn.parallel.DistributedDataParallel(network, process_group=group)
batch = torch.randint(1000, (4, 32), device=DEVICE)
for _ in range(1 + ROUNDS):
    for name, wrapped in models.items():
        times[name].append(step_ms(wrapped, batch, name != "no communication"))
if dist.get_rank() == 0:
    print(f"{sum(tensor.numel() for tensor in network.parameters()):,} parameters")
    for name, each in times.items():
        print(f"{name}: {median(each[1:]):.2f} ms a step")
dist.destroy_process_group()
