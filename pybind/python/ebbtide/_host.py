"""Conversions between the program's values and plain memory, for the native module.

They are here because they need NumPy, or speak another library's protocol, and that is simpler in
Python. A `keeper` is any object that keeps a piece of memory valid while it lives.
"""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ebbtide._errors import InvalidArgumentError, UnavailableError

# The dtypes that an array can hold and that NumPy gets from the package `ml_dtypes`.
_INT4_NAMES = {"int4", "uint4"}
_ML_NAMES = {
    "bfloat16",
    *(f"float8_{it}" for it in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz")),
    *(f"float8_{it}" for it in ("e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")),
    *_INT4_NAMES,
}
# All the dtypes that an array can hold.
_NAMES = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *_ML_NAMES,
}
_NATIVE = {np.dtype(name): name for name in _NAMES - _ML_NAMES}
# The order of the kinds of number, by `dtype.kind`: bools, integers, floats and complex numbers.
# The kind of most floats of `ml_dtypes` is "V".
_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "V": 2, "c": 3}
# The newest version of DLPack that the native module reads.
_DLPACK_VERSION = (1, 1)
# DLPack's device type and id for the host, and its number for CUDA's legacy default stream.
_CPU = (1, 0)
_LEGACY_STREAM = 1


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's dtype for `name`, which is one of `_NAMES`."""
    if name not in _ML_NAMES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as cause:
        raise UnavailableError(f"NumPy needs ml_dtypes for {name}; pip install it") from cause
    if not hasattr(ml_dtypes, name):
        raise UnavailableError(f"ml_dtypes {ml_dtypes.__version__} has no {name}; upgrade it")
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def dtype_name(dtype: DTypeLike) -> str:
    """The name of `dtype` among `_NAMES`. Raises `TypeError` if an array cannot hold that dtype."""
    if isinstance(dtype, str) and dtype in _NAMES:
        return dtype
    # The table comes first because `dtype.name` is slow: it takes microseconds.
    name = _NATIVE.get(np.dtype(dtype)) or np.dtype(dtype).name
    if name not in _NAMES:
        raise TypeError(f"an array cannot hold {np.dtype(dtype)}; it can hold {sorted(_NAMES)}")
    return name


def view_dtype_name(dtype: DTypeLike) -> str:
    """Like `dtype_name`, for a view, which cannot convert its bytes to another byte order."""
    name = dtype_name(dtype)
    if not (isinstance(dtype, str) and dtype in _NAMES) and not np.dtype(dtype).isnative:
        raise TypeError(f"a view cannot be {np.dtype(dtype)}; arrays have the machine's byte order")
    return name


def _as_array(value: ArrayLike, dtype: DTypeLike | None) -> NDArray[Any]:
    masked = sys.modules.get("numpy.ma")
    if masked and masked.is_masked(value):
        raise InvalidArgumentError("the value has masked elements; fill them first")
    return np.asarray(value, None if dtype is None else numpy_dtype(dtype_name(dtype)))


def _owner_in_place(value: Any, array: NDArray[Any]) -> object:  # noqa: ANN401
    """The object that keeps `array` valid. Raises unless `array` is `value`'s own memory.

    Where it can, this returns `value` itself or a memoryview of it. The cycle collector can follow
    those, but cannot follow a NumPy array to its base.
    """
    address = array.__array_interface__["data"][0]
    if isinstance(value, np.ndarray) or hasattr(value, "__array_interface__"):
        # If making `array` took a copy, the value now reports a different address.
        if value.__array_interface__["data"][0] == address:
            return value if isinstance(value, np.ndarray) else array
    else:
        try:
            view = memoryview(value)
        except TypeError:
            view = None
        if view is not None and (array.size == 0 or np.may_share_memory(array, np.asarray(view))):
            return view
    raise InvalidArgumentError(
        f"copy=False cannot share this {type(value).__name__}, since NumPy has to convert it"
    )


def describe(
    value: ArrayLike, dtype: DTypeLike | None, may_copy: bool
) -> tuple[str, tuple[int, ...], int, int, bool, object]:
    """Makes the elements of `value` dense, aligned and in the machine's byte order.

    Returns their dtype's name, their shape, address and size in bytes, whether they are writable,
    and the object that keeps them valid. Without `may_copy`, a value that would need a copy raises.
    """
    array = _as_array(value, dtype)
    name = dtype_name(array.dtype)
    needs = {
        "is not C-contiguous": array.flags.c_contiguous,
        "is not in this machine's byte order": array.dtype.isnative,
        "is not aligned for its dtype": array.flags.aligned,
    }
    if obstacles := [obstacle for obstacle, holds in needs.items() if not holds]:
        if not may_copy:
            raise InvalidArgumentError(f"copy=False cannot share a value that {obstacles[0]}")
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    address, read_only = array.__array_interface__["data"]
    owner = (value, array) if may_copy else _owner_in_place(value, array)
    return name, array.shape, address, array.nbytes, not read_only, owner


def _kind(dtype: np.dtype[Any]) -> str:
    """`dtype.kind`, except that the 4-bit integers count as integers."""
    return "i" if dtype.kind == "V" and dtype.name in _INT4_NAMES else dtype.kind


def cast(value: ArrayLike, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`value` as an array of `dtype`.

    It refuses a dtype of a lower kind, such as an integer one for floats, and integers that do not
    fit.
    """
    array = _as_array(value, None)
    dtype_name(array.dtype)
    if _KIND_ORDER[_kind(array.dtype)] > _KIND_ORDER[_kind(dtype)] and array.size:
        raise InvalidArgumentError(f"cannot copy {array.dtype} to {dtype}")
    if array.dtype != dtype and array.dtype not in _NATIVE and dtype not in _NATIVE:
        # Not every pair of the dtypes of `ml_dtypes` has a cast, but all their values are float32s.
        array = array.astype(np.float32)
    if _kind(dtype) != dtype.kind:
        # A cast to a 4-bit integer warns of a value that does not fit, which is refused below.
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype, copy=False)
    else:
        converted = array.astype(dtype, copy=False)
    if _kind(dtype) in "iu" and converted is not array and not np.array_equal(converted, array):
        raise InvalidArgumentError(f"some of the values do not fit {dtype}")
    return converted


def check_destination(out: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Checks that an array of this shape and dtype can be read into `out`.

    Returns whether its bytes can go there directly, because `out` is dense, aligned and unmasked.
    """
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not a {type(out).__name__}")
    if (out.shape, out.dtype) != (shape, dtype):
        raise InvalidArgumentError(
            f"cannot read {dtype}{list(shape)} into {out.dtype}{list(out.shape)}"
        )
    if not out.flags.writeable:
        raise InvalidArgumentError("out is read-only")
    return out.flags.c_contiguous and out.flags.aligned and not hasattr(out, "mask")


def with_valid_bools(values: NDArray[Any]) -> NDArray[Any]:
    """Makes each byte of a bool array 0 or 1, as NumPy expects. A kernel may write any byte."""
    if values.dtype == bool:
        np.not_equal(values.view(np.uint8), 0, out=values)
    return values


def struct_bytes(value: object, limit: int) -> bytes | None:
    """The bytes of a struct for a kernel, or None if `value` is not a kind of struct."""
    if isinstance(value, (np.void, np.ndarray)) and value.dtype.names and value.shape == ():
        if value.dtype.hasobject or value.dtype != value.dtype.newbyteorder("="):
            raise InvalidArgumentError(
                f"a struct holds numbers in this machine's byte order, and {value.dtype} does not"
            )
        value = value.tobytes()
    if not isinstance(value, (bytes, bytearray, memoryview, ctypes.Structure, ctypes.Union)):
        return None
    view = memoryview(value)
    if view.nbytes > limit:
        raise InvalidArgumentError(f"a struct of {view.nbytes} bytes; the limit is {limit}")
    return view.tobytes()


class _Described:
    """Memory that NumPy can make an array of. That array keeps this object, and so the keeper."""

    def __init__(self, interface: dict[str, object], keeper: object) -> None:
        self.__array_interface__ = interface
        self.keeper = keeper


def view(interface: dict[str, object], keeper: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A NumPy array of `dtype` over the memory that the array interface `interface` describes."""
    return np.asarray(_Described(interface, keeper)).view(dtype)


def read_only(
    address: int, shape: tuple[int, ...], dtype: np.dtype[Any], keeper: object
) -> NDArray[Any]:
    """A read-only NumPy array over the dense elements at `address`."""
    typestr = f"|V{dtype.itemsize}"
    interface = {"data": (address, True), "shape": shape, "typestr": typestr, "version": 3}
    return view(interface, keeper, dtype)


def gather(
    address: int, size: int, shape: list[int], strides: list[int] | None, keeper: object
) -> NDArray[np.uint8]:
    """The bytes of the strided elements at `address`, each of `size` bytes, in row-major order."""
    if 0 in shape:
        return np.empty(0, np.uint8)
    interface: dict[str, object] = {"data": (address, True), "typestr": f"|V{size}", "version": 3}
    interface |= {"shape": tuple(shape), "strides": tuple(strides) if strides else None}
    return np.ascontiguousarray(_Described(interface, keeper)).reshape(-1).view(np.uint8)


def unpack_nibbles(address: int, count: int, keeper: object) -> NDArray[np.uint8]:
    """A byte for each of the `count` 4-bit elements at `address`. A byte's low half comes first."""
    packed = gather(address, 1, [(count + 1) // 2], None, keeper)
    unpacked = np.empty(count, np.uint8)
    unpacked[0::2] = packed & 0xF
    unpacked[1::2] = packed[: count // 2] >> 4
    return unpacked


def dlpack_device(source: Any) -> tuple[int, int]:  # noqa: ANN401
    """DLPack's device type and id for the memory of `source`."""
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"a {type(source).__name__} has no __dlpack__; use put for it")
    device_type, id = source.__dlpack_device__()
    return int(device_type), int(id)


def dlpack_capsule(source: Any, stream: int | None, to_host: bool, copy: bool | None) -> object:  # noqa: ANN401
    """Asks `source` for a DLPack capsule, in the newest form that it can give.

    `stream` is the CUDA stream that must wait for its writes. `to_host` asks for the values in host
    memory.
    """
    if to_host:
        return source.__dlpack__(max_version=_DLPACK_VERSION, dl_device=_CPU, copy=copy)
    # CUDA's handle 0 means the legacy default stream. DLPack forbids 0, and calls that stream 1.
    streams = {} if stream is None else {"stream": stream or _LEGACY_STREAM}
    try:
        return source.__dlpack__(
            max_version=_DLPACK_VERSION, copy=False if copy is False else None, **streams
        )
    except TypeError:
        return source.__dlpack__(**streams)


def is_writable_on_cuda(interface: dict[str, Any]) -> bool:
    """Whether a `__cuda_array_interface__` allows writes to its memory."""
    return not interface["data"][1]


def read_cuda_interface(
    source: object, interface: dict[str, Any] | None, max_rank: int
) -> tuple[int, str, tuple[int, ...], tuple[int, ...] | None, bool, int | None]:
    """Checks `interface`, the `__cuda_array_interface__` of `source` or None if there is none.

    Returns the memory's address, dtype, shape and strides, whether it is writable, and the stream
    on which it may still be being written.
    """
    if interface is None:
        raise TypeError(f"a {type(source).__name__} has no __cuda_array_interface__")
    if missing := {"shape", "typestr", "data"} - interface.keys():
        raise BufferError(f"the __cuda_array_interface__ lacks {sorted(missing)}")
    shape = interface["shape"]
    strides = interface.get("strides")
    stream = interface.get("stream")
    if len(shape) > max_rank:
        raise BufferError(f"the __cuda_array_interface__ has over {max_rank} dimensions")
    if stream is None and interface.get("version", 0) < 3:
        # Before version 3 the interface names no stream, even while a write is pending.
        stream = _LEGACY_STREAM
    # The interface cannot name a dtype of `ml_dtypes`, but the `dtype` of its array may. NumPy
    # describes those as raw bytes, or for float8_e5m2 as "f1", which it cannot read back.
    described = str(getattr(source, "dtype", ""))
    named = max((it for it in _ML_NAMES if it in described), key=len, default="")
    raw_types = ["V2"] if named == "bfloat16" else ["V1", "f1"]
    is_named = bool(named) and str(interface["typestr"])[-2:] in raw_types
    dtype = np.dtype(raw_types[0] if is_named else interface["typestr"])
    faults = {
        "has a mask": interface.get("mask") is not None,
        "is not in this machine's byte order": not dtype.isnative,
        "has a negative dimension": any(dim < 0 for dim in shape),
        "has strides that do not match its shape": strides is not None
        and len(strides) != len(shape),
        "names no valid stream": stream is not None and stream <= 0,
    }
    for fault, found in faults.items():
        if found:
            raise BufferError(f"the __cuda_array_interface__ {fault}")
    address, read_only = interface["data"]
    name = named if is_named else dtype_name(dtype)
    return address or 0, name, shape, strides, not read_only, stream
