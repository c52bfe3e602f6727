"""Builds the peers on GPU memory, and gives each its best settings."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path

from .contestants import CACHE, LOCAL, SOURCES, UCX, Contestant, install, is_stale, run

CUDA_AWARE = LOCAL | {"OMPI_MCA_opal_cuda_support": "true", "OMPI_MCA_btl": "self,sm"}
# NCCL's best counts of blocks for each of two ranks on a GPU. They all wait for each other and take
# a multiprocessor each, so more ranks must share as many or they would never all run.
NCCL_BLOCKS = (32, 60)
NVSHMEM_PACKAGE = "nvidia-nvshmem-cu13"


def ranks_per_gpu(ranks: int) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return ceil(ranks / len(visible.split(",")))
    listed = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True)
    return ceil(ranks / max(1, sum(line.startswith("GPU") for line in listed.splitlines())))


def install_peers(prefix: Path | None) -> Path:
    """`prefix` holds a CUDA-aware Open MPI, with NCCL in its folder nccl/."""
    if prefix is None:
        prefix = CACHE / "gpu"
        install("openmpi=5", prefix, CONDA_OVERRIDE_CUDA="13.0")
        if not (prefix / "nccl").exists():
            wheels = prefix / "wheels"
            run(sys.executable, "-m", "pip", "install", "-qt", wheels, "nvidia-nccl-cu13>=2.30")
            (wheels / "nvidia" / "nccl").rename(prefix / "nccl")
    return prefix


def build(source: str, program: Path, mpi: Path, library: Path) -> None:
    if is_stale(program):
        flags = ["-std=c++20", "-O3", "-arch=native", f"-l:{library.name}", "-lmpi"]
        for folder in (mpi, library.parents[1]):
            flags += [f"-I{folder}/include", f"-L{folder}/lib", f"-Xlinker=-rpath={folder}/lib"]
        run("nvcc", SOURCES / source, *flags, "-o", program)


def under_mpi(prefix: Path, ranks: int, program: Path) -> list[str]:
    launch = [str(prefix / "bin" / "mpiexec"), "-n", str(ranks), "--oversubscribe"]
    return [*launch, "--bind-to", "none", str(program)]


def nccl_settings(sharing: int, threads: bool) -> Iterator[tuple[str, dict[str, str]]]:
    """With their names, for so many ranks `sharing` each GPU."""

    def share(blocks: int) -> int:
        return 2 * blocks // max(2, sharing)

    common = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
    # Sends and receives have their own count, which is a power of two.
    channels = str(1 << share(NCCL_BLOCKS[-1]).bit_length() - 1)
    if sharing > 2:
        common |= {"NCCL_MAX_CTAS": str(share(NCCL_BLOCKS[-1])), "NCCL_MAX_P2P_NCHANNELS": channels}
    if sharing > 2 and threads:
        # No rank's kernel may be in line behind another's, or wait while another rank connects.
        common |= {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "NCCL_RUNTIME_CONNECT": "0"}
    yield "NCCL", common | {"PEER_WINDOWS": "1"}
    for blocks in NCCL_BLOCKS:
        setting = dict.fromkeys(("NCCL_MIN_CTAS", "NCCL_MAX_CTAS"), str(share(blocks)))
        setting |= {"NCCL_MIN_P2P_NCHANNELS": channels, "NCCL_NCHANNELS_PER_NET_PEER": channels}
        # Replays are faster without it, and no other call is made while one is under way.
        setting["NCCL_GRAPH_MIXING_SUPPORT"] = "0"
        cut = f", cut to {share(blocks)}" if sharing > 2 else ""
        yield f"NCCL {blocks} CTAs{cut}", common | setting


def gpu_peers(ranks: int, threads: bool, prefix: Path | None) -> Iterator[Contestant]:
    """NCCL and Open MPI."""
    prefix = install_peers(prefix)
    program = prefix / "bin" / "peer"
    build("gpu.cu", program, prefix, prefix / "nccl" / "lib" / "libnccl.so.2")
    launch = under_mpi(prefix, ranks, program)
    nccl = [str(program), "nccl", str(ranks)] if threads else [*launch, "nccl", "1"]
    for name, setting in nccl_settings(ranks_per_gpu(ranks), threads):
        yield Contestant(name, nccl, CUDA_AWARE | setting)
    if not threads:
        mpi = [*launch, "mpi", "1"]
        yield Contestant("openmpi 5 UCX", mpi, CUDA_AWARE | UCX | {"UCX_TLS": "self,sm,cuda"})
        smcuda = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm,smcuda"}
        yield Contestant("openmpi 5 smcuda", mpi, CUDA_AWARE | smcuda)


def nvshmem(ranks: int, situation: str, prefix: Path | None, only: str) -> Iterator[Contestant]:
    """Its ranks are processes, which need MPS to run its collectives on one GPU."""
    shared = ranks_per_gpu(ranks) > 1
    runs = situation == "mps" or (situation == "processes" and not shared)
    if not (runs and re.search(only, "NVSHMEM")):
        return
    prefix = install_peers(prefix)
    program = prefix / "bin" / "nvshmem-peer"
    try:
        package = importlib.metadata.distribution(NVSHMEM_PACKAGE)
        lib = Path(str(package.locate_file("nvidia/nvshmem/lib")))
        build("nvshmem.cu", program, prefix, lib / "libnvshmem_host.so.3")
    except (importlib.metadata.PackageNotFoundError, subprocess.CalledProcessError):
        print(f"NVSHMEM is left out: {NVSHMEM_PACKAGE} is absent or did not build", file=sys.stderr)
        return
    # It loads its bootstrap as a plugin.
    path = os.pathsep.join(filter(None, [str(lib), os.environ.get("LD_LIBRARY_PATH")]))
    setting = {"LD_LIBRARY_PATH": path, "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo"}
    setting["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    if shared:
        setting |= {"NVSHMEM_DISABLE_NCCL": "1", "NVSHMEM_DISABLE_NVLS": "1"}
        # Giving each rank a part of the GPU, as it otherwise demands, would slow the app's kernels.
        setting["NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = "1"
    yield Contestant("NVSHMEM", under_mpi(prefix, ranks, program), LOCAL | setting)


@contextmanager
def private_mps() -> Iterator[dict[str, str]]:
    """Runs an MPS daemon that only programs with the yielded environment can reach."""
    with tempfile.TemporaryDirectory() as pipes, tempfile.TemporaryDirectory() as logs:
        environment = {"CUDA_MPS_PIPE_DIRECTORY": pipes, "CUDA_MPS_LOG_DIRECTORY": logs}
        run("nvidia-cuda-mps-control", "-d", **environment)
        try:
            yield environment
        finally:
            # It waits for its clients, and one may have hung.
            control = ["timeout", "20", "nvidia-cuda-mps-control"]
            subprocess.run(control, check=False, input=b"quit\n", env=os.environ | environment)
