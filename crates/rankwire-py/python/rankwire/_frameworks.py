"""What the native module asks about NumPy, CuPy and torch. It imports only the first."""

import pickle
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from ._errors import Invalid, Unusable
from ._native import Buffer, Element, Stream, Window

unpickled = pickle.loads


def pickled(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def call_site() -> str:
    caller = sys._getframe(1)
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"


def framework_of(value: object) -> str:
    """For an array or a stream, which may be of a subclass."""
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((name for name in packages if name in ("torch", "cupy", "numpy")), "")


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_cupy(value: object) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def located(dtype: Any) -> np.dtype[np.void]:
    """The type of a `value` of 32 or 64 bits and its `location`, for min and max with location."""
    value = np.dtype(dtype)
    return np.dtype([("value", value), ("location", f"u{value.itemsize}")])


LOCATED = {located(name): f"located {name}" for name in ("int32", "int64", "float32", "float64")}


@cache
def element_of(dtype: Any) -> Element:
    if not isinstance(dtype, np.dtype):
        return Element(str(dtype).removeprefix("torch."), dtype.itemsize)
    if dtype.hasobject:
        raise Unusable("holds Python objects, which only the collectives on values take")
    return Element(LOCATED.get(dtype, str(dtype)), dtype.itemsize)


def find_type(dtype: Any) -> tuple[Any, Element]:
    found = dtype if framework_of(dtype) == "torch" else np.dtype(dtype)
    return found, element_of(found)


# By GPU and handle. Each keeps its stream from being destroyed, and the handle from being reused.
_streams: dict[tuple[int, int], Stream] = {}
MOST_STREAMS = 256


def stream_at(gpu: int, handle: int, owner: object = None) -> Stream:
    if (stream := _streams.get((gpu, handle))) is None:
        if len(_streams) >= MOST_STREAMS:
            _streams.clear()
        stream = _streams[gpu, handle] = Stream(gpu, handle, owner)
    return stream


def wrap_stream(stream: Any) -> Stream:
    match framework_of(stream):
        case "torch":
            return stream_at(stream.device.index, stream.cuda_stream, stream)
        case "cupy":
            current = sys.modules["cupy"].cuda.get_device_id()
            return stream_at(
                current if stream.device_id < 0 else stream.device_id, stream.ptr, stream
            )
    raise Unusable(f"is a {type(stream).__name__}, not a stream of CuPy or torch")


def current_stream(framework: str, gpu: int) -> Stream:
    """With no framework, it is the default stream."""
    match framework:
        case "torch":
            # Ten times as fast as making a torch.cuda.Stream, none of which is ever destroyed.
            return stream_at(gpu, sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))
        case "cupy":
            stream = sys.modules["cupy"].cuda.get_current_stream(gpu)
            return stream_at(gpu, stream.ptr, stream)
    return stream_at(gpu, 0)


def run_on(stream: Any, step: Callable[[], object]) -> None:
    with sys.modules["torch"].cuda.stream(stream) if framework_of(stream) == "torch" else stream:
        step()


class Copy:
    """A contiguous array that stands in for the `original`.

    If the caller goes on using that meanwhile, only the elements that `change` are written back.
    """

    def __init__(self, original: Any, array: Any, change: bool) -> None:
        self.original, self.array = original, array
        self.framework = sys.modules[framework_of(array)]
        self.before = self.framework.asarray(self.bytes(), copy=True) if change else None

    def bytes(self) -> Any:
        flat = self.array.reshape(-1).view(self.framework.uint8)
        return flat.reshape(*self.array.shape, self.array.dtype.itemsize)

    def write_back(self) -> None:
        if self.before is None:
            self.original[...] = self.array
            return
        changed = (self.bytes() != self.before).any(-1)
        if is_tensor(self.array):
            self.original[...] = self.array.where(changed, self.original)
        else:
            self.framework.copyto(self.original, self.array, where=changed)
        self.before[...] = self.bytes()


def stream_of(keeper: Any) -> Stream:
    array = keeper.array if isinstance(keeper, Copy) else keeper
    if is_tensor(array):
        return current_stream("torch", array.get_device())
    return current_stream("cupy", array.device.id)


def describe(
    array: Any, writes: bool, writes_some: bool
) -> tuple[Any, bool, int, tuple[int, ...], Element, Stream | None]:
    """Its keeper and whether that is a `Copy`, its address, shape and type, and its GPU's stream."""
    if is_tensor(array):
        torch = sys.modules["torch"]
        if array.layout is not torch.strided or not (array.is_cpu or array.is_cuda):
            raise Unusable(f"is a {array.layout} tensor on {array.device}, which has no address")
        dense = array
        if not array.is_contiguous() or array.is_conj() or array.is_neg():
            array = array.detach()
            if writes and any(
                step == 0 and n > 1 for step, n in zip(array.stride(), array.shape, strict=True)
            ):
                raise Unusable("is read-only, as its elements share their memory")
            dense = array.clone(memory_format=torch.contiguous_format)
        address, is_on_gpu = dense.data_ptr(), array.is_cuda
    elif is_cupy(array):
        dense = array if array.flags.c_contiguous else array.copy(order="C")
        address, is_on_gpu = dense.data.ptr, True
    else:
        array = as_numpy(array)
        if writes and not array.flags.writeable:
            raise Unusable("is read-only")
        dense = array if array.flags.c_contiguous and array.flags.aligned else array.copy()
        address, is_on_gpu = dense.ctypes.data, False
    is_copy = writes and dense is not array
    keeper = Copy(array, dense, writes_some) if is_copy else dense
    stream = stream_of(dense) if is_on_gpu else None
    return keeper, is_copy, address, dense.shape, element_of(dense.dtype), stream


def as_numpy(array: Any) -> np.ndarray[Any, Any]:
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    try:
        return np.asarray(memoryview(array))
    except TypeError:
        kind = type(array).__name__
        raise Unusable(f"is a {kind}, not an array of NumPy, CuPy or torch") from None


def numpy_type(dtype: Any) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch.") if framework_of(dtype) == "torch" else dtype)


def torch_type(dtype: Any) -> Any:
    return getattr(import_module("torch"), str(dtype).removeprefix("torch."))


class Pane:
    """The bytes of a window, for one framework's arrays to hold on to."""

    def __init__(self, window: Window, size: int, framework: str) -> None:
        self.window, self.framework = window, framework
        interface = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (window.address, False),
            "version": 3,
        }
        on_gpu = window.gpu is not None
        setattr(self, "__cuda_array_interface__" if on_gpu else "__array_interface__", interface)
        self.note_use()

    def note_use(self) -> None:
        if self.window.gpu is not None:
            self.window.note_use(current_stream(self.framework, self.window.gpu))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The last array has gone, but the kernels that were given it may not have run.
        if not is_finalizing():
            self.note_use()


def show(window: Window, shape: tuple[int, ...], dtype: Any, framework: str) -> Any:
    if framework == ("cupy" if window.gpu is None else "numpy"):
        where = "host" if window.gpu is None else "GPU"
        raise Invalid(f"`buffer` is in {where} memory, which {framework} cannot use")
    module, size = import_module(framework), int(np.prod(shape)) * dtype.itemsize
    if framework == "torch":
        device = "cpu" if window.gpu is None else f"cuda:{window.gpu}"
        if size == 0:
            return module.empty(shape, dtype=torch_type(dtype), device=device)
        if window.gpu is not None:
            module.cuda.init()
        pane = Pane(window, size, framework)
        flat = module.as_tensor(np.asarray(pane) if window.gpu is None else pane, device=device)
        return flat.view(torch_type(dtype)).view(shape)
    if size == 0:
        return module.empty(shape, numpy_type(dtype))
    return module.asarray(Pane(window, size, framework)).view(numpy_type(dtype)).reshape(shape)


def convert(array: np.ndarray[Any, Any], dtype: Any, copy: bool | None) -> np.ndarray[Any, Any]:
    return np.array(array, dtype, copy=copy)


def rows_like(data: np.ndarray[Any, Any], model: Any) -> Any:
    """These bytes, as an array of the type, framework and row shape of `model`."""
    if is_tensor(model):
        rows = (
            sys.modules["torch"].from_numpy(data).view(model.dtype)
            if data.size
            else model.new_empty(0)
        )
    else:
        model = model.numpy() if isinstance(model, Buffer) else as_numpy(model)
        rows = data.view(model.dtype)
    return rows.reshape(-1, *model.shape[1:])


def on_bytes(function: Any, model: Any) -> Callable[[bytes, bytes], bytes]:
    """A user's reduction, for the bytes of elements like those of `model`."""
    if not callable(function):
        raise Unusable(f"is a {type(function).__name__}, not a name or a function")
    dtype = numpy_type(model.dtype if hasattr(model, "dtype") else as_numpy(model).dtype)

    def merge(total: bytes, other: bytes) -> bytes:
        left, right = np.frombuffer(total, dtype), np.frombuffer(other, dtype)
        merged = np.asarray(function(left, right))
        if merged.shape != left.shape:
            raise Invalid(f"`op` gave an array of shape {merged.shape} for two of {left.shape}")
        return merged.astype(dtype, casting="same_kind").tobytes()

    return merge


def turned(array: Any, axes: int) -> Any:
    """With its first `axes` in reverse, so that Fortran's order becomes C's."""
    if isinstance(array, Buffer) or array.ndim < axes:
        return array
    order = (*reversed(range(axes)), *range(axes, array.ndim))
    return array.permute(order) if is_tensor(array) else array.transpose(order)


def as_ids(ids: Any) -> np.ndarray[Any, np.dtype[np.uint64]]:
    found = np.asarray(ids.cpu() if is_tensor(ids) else ids.get() if is_cupy(ids) else ids)
    if found.ndim != 1 or found.size and (found.dtype.kind not in "iu" or found.min() < 0):
        raise Unusable("must be a list of integers that are not negative")
    return np.ascontiguousarray(found, np.uint64)


def as_struct(data: bytes) -> np.void:
    """CuPy passes this to a kernel by value."""
    struct: np.void = np.frombuffer(data, [("words", "u8", len(data) // 8)])[0]
    return struct
