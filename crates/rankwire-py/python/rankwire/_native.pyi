"""The native classes. Each method is as its namesake in Rust, where `cargo doc` says more."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar, final

import numpy as np

_T = TypeVar("_T")
# Of NumPy, CuPy or torch, a `Buffer`, or anything with Python's buffer protocol.
_Array: TypeAlias = Any
# A `torch.cuda.Stream` or a `cupy.cuda.Stream`.
_GpuStream: TypeAlias = Any
# None is "sum". A function is given two NumPy arrays, the lower ranks' first, and returns a third.
_Op: TypeAlias = str | Callable[[Any, Any], Any] | None
_Counts: TypeAlias = Sequence[int] | np.ndarray[Any, Any]
# Of an array's elements in C order. None is all of them.
_Span: TypeAlias = slice | Strided | None
_Ids: TypeAlias = Sequence[int] | _Array

CUDA_HEADER: str
__version__: str

@final
class Group:
    """An ordered set of ranks that call collectives together, as one of them sees it.

    A call on host arrays is over when it returns. One on GPU arrays is queued on their framework's
    current stream. Outside the group, collectives return at once and change nothing.
    """

    @property
    def rank(self) -> int:
        """Outside the group it is `size`."""
    @property
    def size(self) -> int: ...
    @property
    def is_member(self) -> bool: ...
    @property
    def world_ranks(self) -> list[int]: ...
    @property
    def gpu(self) -> int:
        """The ordinal of this rank's GPU, which is settled at first use."""
    def set_gpu(self, ordinal: int) -> None: ...
    def gpu_path(self) -> str | None: ...
    def traffic(self) -> tuple[int, int]:
        """The messages and bytes that this process has sent to other hosts."""
    def set_timeout(self, seconds: float | None) -> None: ...
    def set_p2p(self, value: int) -> None: ...
    def set_within_host(self, on: bool) -> None: ...
    def barrier(self, stream: _GpuStream = None) -> None:
        """With a stream, that waits in the place of this thread."""
    def synchronize(self) -> None:
        """Waits for this rank's calls. Success is what says that GPU results are good."""
    def quiesce(self) -> None:
        """Waits for all that any rank has started."""
    def alloc(
        self,
        shape: int | Sequence[int],
        dtype: Any = None,
        memory: str = "host",
        *,
        equal: bool = False,
    ) -> Buffer:
        """Zeros in "host" or "gpu" memory. Unless it is `equal`, the first axis may differ by rank."""
    def grow(
        self, buffer: Buffer, length: int, factor: float = 1.5, *, equal: bool = False
    ) -> None:
        """Sets the first axis, and keeps the contents. No array of the buffer may be left."""
    def broadcast(self, data: _Array, root: int | bool) -> None:
        """Copies the root's `data` to all. As a root, `True` on one rank and `False` on the others works too."""
    def all_reduce(self, data: _Array, op: _Op = None) -> None:
        """Replaces each element by its reduction over all ranks."""
    def all_reduce_into(self, input: _Array, output: _Array, op: _Op = None) -> None: ...
    def reduce(self, data: _Array, root: int, op: _Op = None) -> None:
        """Only the root's `data` changes."""
    def reduce_into(
        self, input: _Array, output: _Array | None, root: int, op: _Op = None
    ) -> None: ...
    def reduce_scatter(self, input: _Array, output: _Array, op: _Op = None) -> None:
        """`input` holds an output-sized block for each rank, which gets that block's reduction."""
    def scan(self, input: _Array, output: _Array, op: _Op = None) -> None:
        """Gives each rank the reduction up to and including its own input."""
    def exclusive_scan(self, input: _Array, output: _Array, op: _Op = None) -> None:
        """As `scan`, without the rank's own input. Rank 0's output is unchanged."""
    def all_gather(self, input: _Array, output: _Array) -> None:
        """Lays all inputs end to end in every output."""
    def gather(self, input: _Array, output: _Array | None, root: int) -> None: ...
    def scatter(self, input: _Array | None, output: _Array, root: int) -> None: ...
    def all_to_all(self, input: _Array, output: _Array) -> None:
        """Block `b` of rank `a`'s input becomes block `a` of rank `b`'s output."""
    def all_gather_varying(self, input: _Array, output: _Array, counts: _Counts) -> None:
        """Counts are of rows, along the first axis. `output` may be longer."""
    def gather_varying(
        self, input: _Array, output: _Array | None, counts: _Counts | None, root: int
    ) -> None: ...
    def scatter_varying(
        self, input: _Array | None, counts: _Counts | None, output: _Array, root: int
    ) -> None: ...
    def all_to_all_varying(
        self, input: _Array, send_counts: _Counts, output: _Array, receive_counts: _Counts
    ) -> None: ...
    def migrate(
        self, input: _Array, send_counts: _Counts, output: Buffer | None = None
    ) -> tuple[Any, list[int]]:
        """Sends so many rows to each rank. Gives `output` or a new array, and each rank's count."""
    def broadcast_arrays(self, arrays: Sequence[_Array], root: tuple[int, int]) -> None:
        """`root` is a rank and the index of its array."""
    def all_reduce_arrays(self, arrays: Sequence[_Array], op: _Op = None) -> None: ...
    def exact_sum(self, terms: _Array) -> float:
        """Correctly rounded, and so the same for any number of ranks."""
    def exact_dot(self, a: _Array, b: _Array) -> float: ...
    def broadcast_value(self, value: _T, root: int | bool) -> _T:
        """Gives the root's value. Values travel as pickles."""
    def all_gather_value(self, value: _T) -> list[_T]: ...
    def all_to_all_values(self, values: Sequence[_T]) -> list[_T]: ...
    def run(self, collective: Collective) -> None: ...
    def batch(self, collectives: Sequence[Collective]) -> None:
        """Several small collectives in one round or launch."""
    def start(self, collective: Collective) -> Request:
        """Leave its arrays alone until the request has been waited for."""
    def plan(self, collective: Collective) -> Request:
        """Checks it on all ranks, without running it."""
    def capture(self, stream: _GpuStream, step: Callable[[], object]) -> Graph:
        """Captures what `step` queues, with `stream` as the current one."""
    def split(self, colour: int | None, key: int = 0) -> Group: ...
    def part(self, ranks: Sequence[int], tag: int = 0) -> Group:
        """Only these ranks call it."""
    def this_host(self) -> Group: ...
    def this_gpu(self) -> Group: ...
    def alone(self) -> Group: ...
    def gpu_leaders(self) -> Group: ...
    def leaders(self, colour: int) -> Group: ...
    def shrink(self) -> Group:
        """After a failure, the group of the ranks that are left."""
    def send(self, data: _Array, to: int, tag: int = 0) -> None: ...
    def receive(self, data: _Array, source: int, tag: int = 0) -> None: ...
    def start_send(self, data: _Array, to: int, tag: int = 0) -> Sending: ...
    def start_receive(self, data: _Array, source: int, tag: int = 0) -> Receiving: ...
    def send_receive(
        self, input: _Array, to: int, output: _Array, source: int, tag: int = 0
    ) -> None: ...
    def probe(self, source: int | None = None, tag: int = 0) -> tuple[int, int]:
        """Waits for a message. Gives its sender and how many elements it has."""
    def try_probe(self, source: int | None = None, tag: int = 0) -> tuple[int, int] | None: ...
    def sender(self, to: int, data: _Array, span: _Span = None, tag: int = 0) -> Sender: ...
    def receiver(self, source: int, data: _Array, span: _Span = None, tag: int = 0) -> Receiver: ...
    def hub(
        self,
        senders: Sequence[tuple[int, int, int]],
        data: _Array,
        tag: int = 0,
        reply_tag: int = 1,
    ) -> Hub:
        """Each sender is a rank, and the start and end of its range of `data`."""
    def signals(self, slots: int) -> Signals: ...
    def grid(
        self,
        extents: Sequence[int],
        periodic: bool | Sequence[bool] | None = None,
        map: Callable[[tuple[int, ...]], int] | None = None,
    ) -> Grid:
        """Extents of 0 are chosen. `map` gives the rank at each point."""
    def indexed_halo(self, owned: _Ids, needed: _Ids) -> Halo:
        """For arrays with a row for each id that is owned, and then for each that is needed."""
    def close(self) -> None:
        """Leaves the group."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def _refuse(self, problem: str) -> None: ...

@final
class Collective:
    """A call and its arguments, for `Group.run`, `batch`, `start` and `plan`."""

    @staticmethod
    def broadcast(data: _Array, root: int | bool) -> Collective: ...
    @staticmethod
    def all_reduce(data: _Array, op: _Op = None) -> Collective: ...
    @staticmethod
    def all_reduce_into(input: _Array, output: _Array, op: _Op = None) -> Collective: ...
    @staticmethod
    def reduce(data: _Array, root: int, op: _Op = None) -> Collective: ...
    @staticmethod
    def reduce_into(
        input: _Array, output: _Array | None, root: int, op: _Op = None
    ) -> Collective: ...
    @staticmethod
    def reduce_scatter(input: _Array, output: _Array, op: _Op = None) -> Collective: ...
    @staticmethod
    def scan(input: _Array, output: _Array, op: _Op = None) -> Collective: ...
    @staticmethod
    def exclusive_scan(input: _Array, output: _Array, op: _Op = None) -> Collective: ...
    @staticmethod
    def all_gather(input: _Array, output: _Array) -> Collective: ...
    @staticmethod
    def gather(input: _Array, output: _Array | None, root: int) -> Collective: ...
    @staticmethod
    def scatter(input: _Array | None, output: _Array, root: int) -> Collective: ...
    @staticmethod
    def all_to_all(input: _Array, output: _Array) -> Collective: ...
    @staticmethod
    def all_gather_varying(input: _Array, output: _Array, counts: _Counts) -> Collective: ...
    @staticmethod
    def gather_varying(
        input: _Array, output: _Array | None, counts: _Counts | None, root: int
    ) -> Collective: ...
    @staticmethod
    def scatter_varying(
        input: _Array | None, counts: _Counts | None, output: _Array, root: int
    ) -> Collective: ...
    @staticmethod
    def all_to_all_varying(
        input: _Array, send_counts: _Counts, output: _Array, receive_counts: _Counts
    ) -> Collective: ...

@final
class Request:
    def start(self) -> None:
        """Starts it again, after waiting for the last run."""
    def run(self) -> None: ...
    def test(self) -> bool:
        """Whether `wait` would return at once."""
    def wait(self) -> None:
        """On a GPU, the result is there for the stream that it was started on."""

@final
class Buffer:
    """Memory that all ranks of a host can address. Its arrays share it, and keep it alive."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def memory(self) -> str: ...
    @property
    def capacity(self) -> int:
        """In rows."""
    @property
    def peers(self) -> list[int]:
        """The address of each rank's part, or 0."""
    @property
    def peer_table(self) -> int:
        """The address of a copy of `peers`, for kernels."""
    def is_on_this_host(self, rank: int) -> bool: ...
    def numpy(self) -> np.ndarray[Any, Any]: ...
    def cupy(self) -> Any: ...
    def torch(self) -> Any: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]: ...
    def __len__(self) -> int: ...
    def put(self, data: _Array, to: int, start: int = 0) -> None:
        """Writes another rank's rows. Order it with signals or a barrier."""
    def get(self, data: _Array, source: int, start: int = 0) -> None: ...

@final
class Graph:
    def launch(self, stream: _GpuStream = None) -> None:
        """Collective. The default is the stream of the capture."""

@final
class Sending:
    def test(self) -> bool:
        """Whether `wait` would return at once."""
    def wait(self) -> None: ...

@final
class Receiving:
    def test(self) -> bool:
        """Whether `wait` would return at once."""
    def wait(self) -> None: ...

@final
class Strided:
    """`count` blocks of `block` elements, the first at `start` and the others `stride` apart."""

    def __new__(cls, start: int, block: int, count: int, stride: int) -> Self: ...

@final
class Sender:
    def resize(self, data: _Array, span: _Span = None) -> None: ...
    def start(self, data: _Array) -> None:
        """`data` is free again on return."""
    def test(self) -> bool:
        """Whether `wait` would return at once."""
    def wait(self) -> None: ...
    @property
    def went_straight(self) -> bool: ...

@final
class Receiver:
    def resize(self, data: _Array, span: _Span = None) -> None: ...
    def register(self, data: _Array) -> None:
        """Lets the sender write straight into GPU memory that stays until both ends have gone."""
    def start(self, data: _Array) -> None:
        """Until `wait`, the span belongs to the channel."""
    def test(self) -> bool:
        """Whether `wait` would return at once."""
    def wait(self) -> None: ...

@final
class Hub:
    def resize(self, bounds: Sequence[tuple[int, int]], data: _Array) -> None: ...
    def start(self, data: _Array) -> None: ...
    def next(self) -> tuple[int, int, int] | None:
        """The sender whose range has arrived next, with that range. None after the last."""
    def wait(self) -> None: ...
    def reply(self, data: _Array, to: int | None = None) -> None:
        """Sends one sender its range of `data`, or all theirs."""

@final
class Signals:
    def signal(self, to: int, slot: int, value: int, stream: _GpuStream = None) -> None: ...
    def wait(self, source: int, slot: int, value: int, stream: _GpuStream = None) -> None: ...
    def value(self, source: int, slot: int) -> int: ...
    def for_kernel(self, stream: _GpuStream) -> np.void:
        """The `rankwire::Signals` of `CUDA_HEADER`, for one launch."""

@final
class Grid:
    @property
    def group(self) -> Group: ...
    @property
    def extents(self) -> tuple[int, ...]: ...
    @property
    def periodic(self) -> tuple[bool, ...]: ...
    @property
    def coordinates(self) -> tuple[int, ...]: ...
    def coordinates_of(self, rank: int) -> tuple[int, ...] | None: ...
    def rank_at(self, coordinates: Sequence[int]) -> int | None: ...
    def neighbour(self, displacement: Sequence[int]) -> int | None: ...
    def block(self, cells: Sequence[int]) -> tuple[slice, ...]:
        """This rank's part of a domain with so many cells."""
    def is_partitioned(self, dimension: int) -> bool: ...
    def force_partitioned(self, dimension: int) -> None: ...
    def reset_partitioned(self) -> None: ...
    def sub(self, keep: Sequence[int]) -> Grid:
        """The slice through this rank that has these dimensions, with a group of its own."""
    def paths(self, memory: str = "host") -> Paths: ...
    def random(self, seed: int) -> Random: ...
    def with_local_sums(self) -> Grid:
        """The same grid, but its `all_reduce` keeps sums and averages to each rank."""
    @property
    def sums_are_local(self) -> bool: ...
    def all_reduce(self, data: _Array, op: str | None = None) -> None: ...
    def sender(
        self, toward: Sequence[int], data: _Array, span: _Span = None, tag: int = 0
    ) -> Sender: ...
    def receiver(
        self, source: Sequence[int], data: _Array, span: _Span = None, tag: int = 0
    ) -> Receiver: ...
    def halo(
        self,
        block: Sequence[int],
        width: int | Sequence[int] | None = None,
        *,
        corners: bool = False,
        order: str = "C",
    ) -> Halo:
        """Around this rank's `block` of so many cells. The default width is 1."""

@final
class Paths:
    def toward(self, displacement: Sequence[int]) -> tuple[str, int | None] | None:
        """ "same gpu", "peer" with the link's performance rank, "same host" or "network"."""
    @property
    def any_peer_access(self) -> bool: ...

@final
class Random:
    def bits(self) -> int: ...
    def uniform(self) -> float: ...

@final
class Halo:
    """A field is an array, or for an indexed halo a pair of an array and its ghosts' shifts."""

    @property
    def shape(self) -> tuple[int, ...]:
        """With the ghosts. A field's further axes are the components of a cell."""
    def exchange(self, *fields: _Array) -> None: ...
    def start(self, *fields: _Array) -> None:
        """Until `finish`, the ghosts belong to the halo."""
    def finish(self) -> None: ...
    def add_back(self, field: _Array) -> None:
        """Adds each ghost to its owner."""
    def rebuild(self, owned: _Ids, needed: _Ids) -> None: ...

def while_waiting(callback: Callable[[], object], body: Callable[[], _T]) -> _T:
    """Runs `body`, and calls `callback` over and over whenever a call in it waits."""

# The rest is for the package's own modules.

@final
class Element:
    def __new__(cls, name: str, size: int) -> Self: ...

@final
class Stream:
    def __new__(cls, gpu: int, handle: int, owner: object) -> Self: ...

@final
class Window:
    @property
    def address(self) -> int: ...
    @property
    def gpu(self) -> int | None: ...
    def note_use(self, stream: Stream) -> None: ...

@final
class Transfers:
    def take(self) -> tuple[int, bool, int | None, int, int, int] | None: ...
    def finish(self, number: int, error: str | None) -> None: ...

@final
class Cluster:
    @staticmethod
    def over_mpi(communicator: int | None) -> Cluster: ...
    @staticmethod
    def over(carrier: object, transfers: Transfers, process: int, processes: int) -> Cluster: ...
    def join(self) -> Group: ...
    def threads(self, count: int, body: Callable[[Group], _T]) -> list[_T]: ...
    def close(self) -> None: ...

def join() -> Group: ...
def join_as(key: str, process: int, processes: int, seconds: float) -> Group: ...
def threads(count: int, body: Callable[[Group], _T]) -> list[_T]: ...
def host_identity(process: int) -> str: ...
def spans_hosts() -> bool: ...
def close_groups() -> None: ...
