"""Forming worlds, and leaving them in order when Python exits."""

import atexit
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, Self, TypeVar

from . import _native
from ._errors import Invalid
from ._native import Group

Result = TypeVar("Result")

# In the order in which they were made, which is the same in all processes.
open_clusters: list[_native.Cluster] = []
# Each ends a thread that makes calls, which must not come out of torch while Python exits.
thread_enders: set[Callable[[], None]] = set()


def close_cluster(cluster: _native.Cluster) -> None:
    if cluster in open_clusters:
        open_clusters.remove(cluster)
        cluster.close()


@atexit.register
def _leave() -> None:
    _native.close_groups()
    for end in list(thread_enders):
        end()
    while open_clusters:
        close_cluster(open_clusters[-1])


class Cluster:
    """The processes that MPI joins: all of the job's, or those of an mpi4py communicator.

    Making it and closing it are collective. It is closed at exit, or when mpi4py finalises MPI.
    """

    __module__ = "rankwire"

    def __init__(self, comm: Any = None) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if comm is not None and not (mpi and isinstance(comm, mpi.Comm)):
            raise Invalid(f"`comm` is a {type(comm).__name__}, not an mpi4py communicator")
        self._native = _native.Cluster.over_mpi(comm.handle if comm is not None else None)
        open_clusters.append(self._native)
        if mpi:
            # MPI_Finalize starts by deleting these attributes.
            key = mpi.Comm.Create_keyval(delete_fn=lambda *_: self.close())
            mpi.COMM_SELF.Set_attr(key, None)

    def join(self) -> Group:
        """Makes each process a rank, with its number in the communicator."""
        return self._native.join()

    def threads(self, count: int, body: Callable[[Group], Result]) -> list[Result]:
        """As `rankwire.threads`."""
        return self._native.threads(count, body)

    def close(self) -> None:
        """Its groups can no longer reach other hosts afterwards."""
        close_cluster(self._native)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@cache
def _whole_job() -> Cluster:
    return Cluster()


def join(comm: Any = None) -> Group:
    """Makes this process a rank, and returns the world once all have joined.

    The world is the processes of the mpi4py communicator `comm`, or else those that `rankwire run`,
    `mpirun`, `srun` or `torchrun` started. MPI is loaded only if they are on several hosts.
    """
    if comm is not None:
        return Cluster(comm).join()
    return _whole_job().join() if _native.spans_hosts() else _native.join()


def threads(count: int, body: Callable[[Group], Result]) -> list[Result]:
    """Runs `body` on `count` threads, each a rank, and returns their results in rank order.

    If ranks fail, this raises the exception that caused the others.
    """
    run = _whole_job().threads if _native.spans_hosts() else _native.threads
    return run(count, body)
