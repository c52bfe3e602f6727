"""rankwire's Python package, beside mpi4py."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .cells import Cell
from .contestants import CACHE, HOST_PEERS, LOCAL, ROOT, SOURCES, UCX, Contestant, install, run
from .front_end import FrontEnd, Setting


@cache
def python_with(built: Path | None, *packages: str) -> tuple[str, dict[str, str]]:
    """An interpreter that has rankwire and the `packages`, and its environment."""
    if built:
        return sys.executable, {"PYTHONPATH": str(built.resolve() / "python")}
    python = ROOT / ".cache" / "torch-newest" / "bin" / "python"
    if not python.exists():
        run(sys.executable, "-m", "venv", python.parents[1])
    run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", ROOT, *packages)
    return str(python), {}


def program(setting: Setting, library: str, package: str) -> tuple[list[str], dict[str, str]]:
    python, environment = python_with(setting.built, package)
    command = [python, str(SOURCES / "python_calls.py"), library, setting.memory]
    return command, environment | {"OMP_NUM_THREADS": "1"}


def ours(setting: Setting) -> Contestant:
    command, environment = program(setting, "rankwire", "mpi4py")
    launch = [str(setting.rankwire), "run", "-n", str(setting.ranks), "--"]
    return Contestant("", [*launch, *command], environment)


def peers(setting: Setting) -> Iterator[Contestant]:
    command, environment = program(setting, "mpi4py", "mpi4py")
    spread = setting.memory == "host" and setting.ranks <= len(os.sched_getaffinity(0))

    def under(prefix: Path, name: str, settings: dict[str, str]) -> Contestant:
        launch = [str(prefix / "bin" / "mpiexec"), "-n", str(setting.ranks)]
        launch += ["--bind-to", "core" if spread else "none"]
        settings = settings | {"MPI4PY_LIBMPI": str(prefix / "lib" / "libmpi.so")}
        settings |= {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
        return Contestant(f"mpi4py, {name}", [*launch, *command], LOCAL | environment | settings)

    if setting.memory == "gpu":
        prefix, aware = setting.gpu_peers or CACHE / "gpu", {"OMPI_MCA_opal_cuda_support": "true"}
        install("openmpi=5", prefix, CONDA_OVERRIDE_CUDA="13.0")
        yield under(prefix, "openmpi 5 UCX", aware | UCX | {"UCX_TLS": "self,sm,cuda"})
        return
    for package in ("openmpi=5", "mpich=5"):
        install(package, prefix := CACHE / package.replace("=", "-"))
        for label, settings in HOST_PEERS[package].items():
            yield under(prefix, package.replace("=", " ") + label, settings)


def meets_target(cell: Cell) -> bool:
    return (cell.ratio or 0) >= (2 if 0 < cell.bytes <= 16 else 1)


FRONT_END = FrontEnd(ours, meets_target, peers)
