"""Ranks are threads. Under `rankwire run -n 2 -- pytest test_api_*.py` they are in two processes."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import rankwire

HERE = Path(__file__).parent
HAS_GPU = torch.cuda.is_available()
HAS_CUPY = HAS_GPU and importlib.util.find_spec("cupy") is not None
THREADS = int(os.environ.get("SUITE_THREADS", "3"))
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
needs_cupy = pytest.mark.skipif(not HAS_CUPY, reason="there is no GPU with CuPy")


class Arrays:
    """Makes one framework's arrays from NumPy's, and reads them back."""

    def __init__(self, name):
        self.name, self.memory = name, "gpu" if name in ("cupy", "cuda") else "host"

    def __call__(self, values, dtype=None):
        values = np.array(values, dtype)
        if self.name == "cupy":
            return importlib.import_module("cupy").asarray(values)
        return values if self.name == "numpy" else torch.from_numpy(values).to(self.name)

    def gappy(self, values):
        """Every second element of a larger array."""
        values = np.asarray(values)
        return self(np.stack([values, np.full_like(values, 77)], -1))[..., 0]

    def read(self, array):
        if self.name == "cupy":
            return array.get()
        return array.copy() if self.name == "numpy" else array.cpu().numpy().copy()

    def same(self, array, expected):
        np.testing.assert_array_equal(self.read(array), expected)

    def of(self, buffer):
        return getattr(buffer, self.name if self.name in ("numpy", "cupy") else "torch")()

    def new_stream(self):
        if self.name == "cupy":
            return importlib.import_module("cupy").cuda.Stream(non_blocking=True)
        return torch.cuda.Stream() if self.name == "cuda" else None

    def use(self, stream):
        return (
            torch.cuda.stream(stream) if self.name == "cuda" else stream or contextlib.nullcontext()
        )


ON_GPU = [pytest.param("cupy", marks=needs_cupy), pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(params=["numpy", "cpu", *ON_GPU])
def xp(request):
    return Arrays(request.param)


@pytest.fixture(params=ON_GPU)
def gpu(request):
    return Arrays(request.param)


def on_ranks(xp=None):
    """Runs the function that it decorates, at once, each rank on a stream of its own."""

    def run(body):
        def rank(world):
            world.set_timeout(30)
            with xp.use(xp.new_stream()) if xp else contextlib.nullcontext():
                body(world)
                return threading.get_ident()

        assert len(rankwire.threads(THREADS, rank)) == THREADS

    return run


def launch(*command, seconds=100, **environment):
    """Gives the output of a job that must succeed."""
    words = ["timeout", "--kill-after=5", str(seconds), *map(str, command)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_on_processes(count, *arguments, **environment):
    return launch("rankwire", "run", "-n", count, "--", sys.executable, *arguments, **environment)
