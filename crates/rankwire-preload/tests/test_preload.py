"""Runs the programs of this folder under real launchers. scripts/test-preload runs this."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
BUILT = ROOT / ".cache" / "preload-tests"
SETTINGS = {
    "RANKWIRE_STATS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # It is the model, and these algorithms hang on an all-gather whose ranks use different types.
    "OMPI_MCA_coll": "^tuned,han",
    "OMP_NUM_THREADS": "1",
}
CORNERS = [
    "reductions",
    "pairs",
    "user_operations",
    "signatures",
    "bottom",
    "resized_blocks",
    "read_only_input",
    "progress",
    "reused_handles",
    "other_communicators",
    "children",
    "large_counts",
    "late_collectives",
]


@dataclass(frozen=True)
class Mpi:
    name: str
    # MPICH never yields, so more ranks than cores take it milliseconds a call.
    ranks: int

    @property
    def prefix(self) -> Path:
        return ROOT / ".cache" / "peers" / f"{self.name}-5"

    def run(
        self,
        *command: object,
        ranks: int = 0,
        library: Path | None = None,
        two_hosts: bool = False,
        **settings: str,
    ) -> subprocess.CompletedProcess[str]:
        launch: list[object] = [self.prefix / "bin" / "mpiexec"]
        if two_hosts:
            launch = [ROOT / "scripts" / "two-hosts", self.prefix, 2 if self.ranks > 2 else 1]
        else:
            settings["OMPI_MCA_btl"] = "^tcp"
        launch += ["-x" if self == OPEN_MPI else "-genv", f"LD_PRELOAD={library or preload(self)}"]
        return shell(*launch, "-n", ranks or self.ranks, *command, **SETTINGS | settings)


OPEN_MPI, MPICH = Mpi("openmpi", 3), Mpi("mpich", 2)
each_mpi = pytest.mark.parametrize("mpi", [OPEN_MPI, MPICH], ids=lambda mpi: mpi.name)


def shell(*command: object, **settings: str) -> subprocess.CompletedProcess[str]:
    words, environment = ["timeout", "-k5", "400", *map(str, command)], os.environ | settings
    done = subprocess.run(
        words, cwd=ROOT, env=environment, check=False, capture_output=True, errors="replace"
    )
    print(done.stdout, done.stderr)
    return done


@cache
def preload(mpi: Mpi) -> Path:
    """Both are built in one folder, so the second works only if the build follows mpicc."""
    library = BUILT / mpi.name / "librankwire_preload.so"
    shell(ROOT / "scripts" / "build-preload", mpi.prefix, library, "dev").check_returncode()
    return library


@cache
def program(mpi: Mpi, source: str) -> Path:
    built, lib = BUILT / mpi.name / Path(source).stem, mpi.prefix / "lib"
    built.parent.mkdir(parents=True, exist_ok=True)
    compiler = ["c++", "-std=c++17", "-pthread"]
    flags = [f"-I{mpi.prefix}/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lmpi", "-ldl"]
    if source.endswith(".f90"):
        compiler, bindings = ["gfortran"], "-lmpi_mpifh" if mpi == OPEN_MPI else "-lmpifort"
        flags = [bindings, *flags]
    shell(*compiler, HERE / source, *flags, "-o", built).check_returncode()
    return built


def assert_passes(done: subprocess.CompletedProcess[str]) -> None:
    """The program's own checks held, and each call took the route that it expected."""
    assert done.returncode == 0
    expected = re.findall(r"^expected: (handled [1-9].*)", done.stdout, re.MULTILINE)
    assert len(expected) == 1
    assert re.findall(r"^rankwire: (handled .*)", done.stderr, re.MULTILINE) == expected


def assert_fails(done: subprocess.CompletedProcess[str], message: str) -> None:
    assert done.returncode not in (0, 124, 137)
    assert re.search(f"rankwire: {message}", done.stderr)


@each_mpi
@pytest.mark.parametrize("hosts", ["0", "0,1,0"])
@pytest.mark.parametrize(
    "case",
    [
        "matrix host",
        "semantics " + " ".join(CORNERS),
        "semantics threads",
        "errors mismatches bad_arguments",
    ],
    ids=["matrix", "corners", "threads", "errors"],
)
def test_programs(mpi: Mpi, hosts: str, case: str) -> None:
    name, *arguments = case.split()
    assert_passes(mpi.run(program(mpi, f"{name}.cpp"), *arguments, RANKWIRE_HOSTS=hosts))


@pytest.mark.parametrize("hosts", ["0", "0,1,2,2,3"])
def test_five_ranks(hosts: str) -> None:
    for name, scenario in (("matrix.cpp", "host"), ("errors.cpp", "mismatches")):
        assert_passes(
            OPEN_MPI.run(program(OPEN_MPI, name), scenario, ranks=5, RANKWIRE_HOSTS=hosts)
        )


@each_mpi
def test_two_network_namespaces(mpi: Mpi) -> None:
    if shell(ROOT / "scripts" / "two-hosts", "--check").returncode != 0:
        pytest.skip("this machine cannot make network namespaces")
    assert_passes(mpi.run(program(mpi, "matrix.cpp"), "host", two_hosts=True))
    assert_passes(mpi.run(program(mpi, "semantics.cpp"), "progress", two_hosts=True))


@each_mpi
def test_communicators_beyond_the_limit_are_passed_on(mpi: Mpi) -> None:
    assert_passes(mpi.run(program(mpi, "semantics.cpp"), "many_communicators", ranks=2))


@each_mpi
def test_the_default_handler_ends_a_wrong_job(mpi: Mpi) -> None:
    done = mpi.run(program(mpi, "errors.cpp"), "fatal_mismatch", ranks=2)
    assert_fails(done, ".*rank 0 sends 1 x MPI_INT to rank 1, but rank 1 expects 2 x MPI_INT")
    done = mpi.run(program(mpi, "errors.cpp"), "early_finalize", ranks=2)
    assert_fails(done, "MPI_Barrier failed: rank 1 left")


@each_mpi
def test_fortran(mpi: Mpi) -> None:
    done = mpi.run(program(mpi, "from_fortran.f90"))
    assert_passes(done)
    rows = [line.split() for line in done.stderr.splitlines() if line.startswith("  MPI_")]
    names = ["MPI_Barrier", "MPI_Bcast", "MPI_Allreduce"]
    assert rows == [[name, str(mpi.ranks), "0"] for name in names]


@each_mpi
def test_mpi4py_through_a_shell(mpi: Mpi) -> None:
    command = ["sh", "-c", f"{ROOT}/.cache/mpi4py/bin/python {HERE}/heat.py"]
    libmpi = str(mpi.prefix / "lib" / "libmpi.so")
    done = mpi.run(*command, ranks=2, MPI4PY_LIBMPI=libmpi)
    plain = mpi.run("env", "-u", "LD_PRELOAD", *command, ranks=2, MPI4PY_LIBMPI=libmpi)
    assert done.returncode == 0 and done.stdout == plain.stdout and "energy" in done.stdout
    assert re.search(r"handled \d{5} calls, passed on 0", done.stderr)
    assert "rankwire" not in plain.stderr


def test_lammps_and_gromacs() -> None:
    options = ["--only=melt|gromacs", "--rounds=1", f"--preload={preload(OPEN_MPI)}"]
    done = shell(ROOT / "bench" / "applications", *options)
    assert done.returncode == 0 and "LAMMPS melt" in done.stdout and "GROMACS" in done.stdout


def test_the_stats_are_off_unless_asked_for() -> None:
    command = [program(OPEN_MPI, "semantics.cpp"), "pairs"]
    done = OPEN_MPI.run(*command, RANKWIRE_STATS="")
    assert done.returncode == 0 and "rankwire" not in done.stderr
    assert_passes(OPEN_MPI.run(*command, RANKWIRE_STATS=" Yes"))
    assert_fails(
        OPEN_MPI.run(*command, RANKWIRE_STATS="lots"), 'RANKWIRE_STATS="lots" is not valid'
    )


def test_the_wrong_mpi_is_named() -> None:
    done = MPICH.run(program(MPICH, "errors.cpp"), library=preload(OPEN_MPI))
    assert_fails(done, "the preload was built for Open MPI, but this program uses MPICH")
    done = OPEN_MPI.run(program(OPEN_MPI, "errors.cpp"), library=preload(MPICH))
    assert_fails(done, "the preload was built for MPICH, but this program uses Open MPI")


def test_a_build_with_no_mpicc_says_so(tmp_path: Path) -> None:
    for tool in ("cargo", "rustc", "cc", "ld"):
        (tmp_path / tool).symlink_to(shutil.which(tool) or tool)
    built = shell("env", f"PATH={tmp_path}", "cargo", "build", "--locked", "-p", "rankwire-preload")
    assert built.returncode == 0 and "no mpicc is on the PATH" in built.stderr
    library = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/librankwire_preload.so"
    done = OPEN_MPI.run(program(OPEN_MPI, "errors.cpp"), library=library)
    assert_fails(done, "the preload was built with no mpicc")
