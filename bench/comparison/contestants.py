"""Installs and builds rankwire and its peers, and says how to run each."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache" / "peers"
SOURCES = ROOT / "bench" / "peers"
APP = ROOT / "crates" / "rankwire-cli" / "src" / "bench"

# The application's own loops must take as long in C++ as in Rust.
AS_FAST_AS_RUST = ["-march=native", "-mprefer-vector-width=512", "-funroll-loops"]

LOCAL = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "^tcp,openib",
    "OMPI_MCA_osc": "sm",
}
UCX = {
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
    "UCX_TLS": "self,sm",
}
# Copying through shared memory, with temporary buffers that malloc keeps.
TWO_COPIES = {
    "OMPI_MCA_smsc": "^cma",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "-1",
}
OPEN_MPI_SETTINGS = {"": {}, " UCX": UCX, " two copies": TWO_COPIES}
HOST_PEERS: dict[str, dict[str, dict[str, str]]] = {
    "openmpi=5": OPEN_MPI_SETTINGS,
    "openmpi=4.1": {**OPEN_MPI_SETTINGS, " coll_sm": {"OMPI_MCA_coll_sm_priority": "100"}},
    "mpich=5": {"": {}},
    "mpich=4.3": {"": {}},
}


@dataclass
class Contestant:
    """A command that takes a socket that gives cases and a number of batches after it."""

    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def run(*command: object, **environment: str) -> None:
    words = [str(word) for word in command]
    if shutil.which(words[0]) is None:
        sys.exit(f"{words[0]} is needed, and is not on the PATH")
    subprocess.run(words, check=True, cwd=ROOT, stdout=sys.stderr, env=os.environ | environment)


def build_rankwire() -> Path:
    run("cargo", "build", "--quiet", "--release", "--package", "rankwire-cli")
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "rankwire"


def install(package: str, prefix: Path, **environment: str) -> None:
    if not (prefix / "bin" / "mpiexec").exists():
        run(
            "micromamba",
            "create",
            "-qy",
            "-p",
            prefix,
            "-c",
            "conda-forge",
            package,
            "ucx",
            **environment,
        )


def is_stale(program: Path) -> bool:
    sources = [*SOURCES.iterdir(), APP / "app.cu", APP / "pattern.h"]
    return not program.exists() or any(s.stat().st_mtime > program.stat().st_mtime for s in sources)


def build_host_peer(package: str) -> tuple[Path, Path]:
    """Gives the MPI's prefix, and the program."""
    prefix = CACHE / package.replace("=", "-")
    install(package, prefix)
    program, lib = prefix / "bin" / "peer", prefix / "lib"
    if is_stale(program):
        flags = ["-std=c++20", "-O3", *AS_FAST_AS_RUST]
        flags += ["-DOMPI_SKIP_MPICXX", f"-I{prefix}/include", f"-L{lib}", f"-Wl,-rpath,{lib}"]
        run("c++", *flags, SOURCES / "host.cpp", "-lmpi", "-o", program)
    return prefix, program


def host_peers(ranks: int, only: str = "") -> Iterator[Contestant]:
    """An MPI is installed and built for only if one of its names matches `only`."""
    crowded = ranks > len(os.sched_getaffinity(0))
    for package, settings in HOST_PEERS.items():
        for label, environment in settings.items():
            name = package.replace("=", " ") + label
            if not re.search(only, name):
                continue
            prefix, program = build_host_peer(package)
            launch = [str(prefix / "bin" / "mpiexec"), "-n", str(ranks)]
            launch += ["--bind-to", "none" if crowded else "core"]
            if package.startswith("openmpi") and crowded:
                launch += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
            yield Contestant(name, [*launch, str(program)], LOCAL | environment)


def on_two_hosts(package: str, ranks: int, ours: Contestant) -> list[Contestant]:
    """rankwire on an MPI, and then that MPI alone, each between two network namespaces."""
    prefix, program = build_host_peer(package)
    launch = [str(ROOT / "scripts" / "two-hosts"), str(prefix), str(ranks // 2)]
    launch += ["--bind-to", "none", "-n", str(ranks)]
    environment = {"RANKWIRE_MPI_LIBRARY": str(prefix / "lib" / "libmpi.so"), "PEER_LINK": "wire"}
    environment["OMPI_MCA_osc"] = "sm"
    if ranks > len(os.sched_getaffinity(0)):
        environment["OMPI_MCA_mpi_yield_when_idle"] = "1"
    return [
        Contestant(ours.name, [*launch, *ours.command, "--link=wire"], environment),
        Contestant(package.replace("=", " "), [*launch, str(program)], environment),
    ]
