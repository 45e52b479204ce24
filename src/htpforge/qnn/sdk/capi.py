"""QNN's C interface, for 64-bit Linux: every layout, table slot and code that htpforge relies on.

Qualcomm promises source compatibility only, so each library's version is checked before a layout is used.
Only the worker process loads a library. This module imports nothing heavy, so that the worker starts fast.
"""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, Union, byref, c_char_p, c_float, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

HTP_BACKEND = 6
OP_PACKAGE = b"qti.aisw"
UNDEFINED = 0x7FFFFFFF
LOG_WARNINGS = 2
BASIC_PROFILE = 1
PER_TENSOR, PER_AXIS, PER_TENSOR_WITH_WIDTH, PER_AXIS_WITH_WIDTH, LPBQ = 0, 1, 2, 3, 5

# The core API versions whose layouts are the ones below, and the QNN releases that have them.
OLDEST_CORE, NEWEST_CORE = (2, 36), (2, 40)
KNOWN_RELEASES = "2.47 to 2.51"


class UnknownLayoutError(Exception):
    """A library, or something that it returned, has a version whose layout is not declared here."""


class ScaleOffset(Structure):
    _fields_ = [("scale", c_float), ("offset", c_int32)]


class AxisScaleOffset(Structure):
    _fields_ = [("axis", c_int32), ("count", c_uint32), ("pairs", POINTER(ScaleOffset))]


class WidthScaleOffset(Structure):
    _fields_ = [("bits", c_uint32), ("scale", c_float), ("offset", c_int32)]


class WidthAxisScales(Structure):
    _fields_ = [
        ("bits", c_uint32),
        ("axis", c_int32),
        ("count", c_uint32),
        ("scales", POINTER(c_float)),
        ("offsets", c_void_p),
    ]


class BlockScales(Structure):
    """`steps` has a byte for each block of each channel."""

    _fields_ = [
        ("axis", c_int32),
        ("pairs", POINTER(ScaleOffset)),
        ("blocks", c_uint32),
        ("step_bits", c_uint32),
        ("storage", c_uint32),
        ("steps", c_char_p),
    ]


class Quantization(Union):
    _fields_ = [
        ("narrow", WidthAxisScales),
        ("in_blocks", POINTER(BlockScales)),
        ("per_tensor", ScaleOffset),
        ("per_axis", AxisScaleOffset),
        ("with_width", WidthScaleOffset),
        ("_widest", c_uint64 * 4),
    ]


class Tensor(Structure):
    """Version 2. Version 1 is the same up to `size`."""

    _fields_ = [
        ("version", c_uint32),
        ("_align", c_uint32),
        ("id", c_uint32),
        ("name", c_char_p),
        ("role", c_uint32),
        ("data_format", c_uint32),
        ("dtype", c_uint32),
        ("_align_quantization", c_uint32),
        ("definition", c_uint32),
        ("encoding", c_uint32),
        ("quantization", Quantization),
        ("rank", c_uint32),
        ("dims", POINTER(c_uint32)),
        ("memory", c_uint32),
        ("data", c_void_p),
        ("size", c_uint32),
        ("dynamic_dims", c_void_p),
        ("sparse_layout", c_uint32),
        ("_sparse", c_uint32 * 2),
        ("is_produced", c_uint32),
    ]


class Scalar(Structure):
    _fields_ = [("dtype", c_uint32), ("value", c_uint64)]


class ParamValue(Union):
    _fields_ = [("scalar", Scalar), ("tensor", Tensor)]


class Param(Structure):
    _fields_ = [("is_tensor", c_uint32), ("name", c_char_p), ("value", ParamValue)]


class Op(Structure):
    _fields_ = [
        ("version", c_uint32),
        ("name", c_char_p),
        ("package", c_char_p),
        ("type", c_char_p),
        ("param_count", c_uint32),
        ("params", POINTER(Param)),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
    ]


class Setting(Structure):
    """One of HTP's own options for a device, a context or a graph. The library reads a prefix of it."""

    _fields_ = [
        ("option", c_uint32),
        ("early_number", c_uint32),
        ("number", c_uint32),
        ("real", c_float),
        ("_rest", c_uint64 * 14),
    ]


class Config(Structure):
    _fields_ = [("option", c_uint32), ("setting", POINTER(Setting)), ("_rest", c_uint64 * 14)]


def soc_setting(soc_id: int) -> Setting:
    """The id is at byte 4 in QNN 2.49 and at byte 8 in 2.47 and 2.51. Each ignores the other place."""
    return Setting(option=0, early_number=soc_id, number=soc_id)


def weight_sharing_setting() -> Setting:
    return Setting(option=1, number=1)


def optimization_setting(level: int) -> Setting:
    return Setting(option=1, number=3, real=level)


def vtcm_setting(megabytes: int) -> Setting:
    return Setting(option=3, number=megabytes)


def threads_setting(count: int) -> Setting:
    return Setting(option=6, number=count)


def configs(settings: Sequence[Setting]) -> Any:
    """The NULL-ended list of pointers that the create calls take. It keeps the settings alive."""
    pointers = [ctypes.pointer(Config(0, ctypes.pointer(setting))) for setting in settings]
    return (POINTER(Config) * (len(pointers) + 1))(*pointers) if pointers else None


class GraphBlob(Structure):
    """Its second part, from `sizes_version` on, is there only if the blob is long enough."""

    _fields_ = [
        ("version", c_uint32),
        ("spill_fill_bytes", c_uint64),
        ("vtcm", c_uint32),
        ("optimization", c_uint32),
        ("_compression", c_uint64),
        ("hvx_threads", c_uint64),
        ("sizes_version", c_uint32),
        ("_tiles", c_uint64 * 3),
        ("io_bytes", c_uint64),
        ("op_bytes", c_uint64),
        ("constant_bytes", c_uint64),
        ("tensor_bytes", c_uint64),
        ("shared_weights_bytes", c_uint64),
    ]


class GraphInfo(Structure):
    """Version 3. Versions 1 and 2 are the same up to `outputs`."""

    _fields_ = [
        ("version", c_uint32),
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
        ("updateable_count", c_uint32),
        ("updateables", POINTER(Tensor)),
        ("blob_size", c_uint32),
        ("blob", POINTER(GraphBlob)),
        ("_op_range", c_uint32 * 2),
    ]


class ContextBlob(Structure):
    _fields_ = [("version", c_uint32), ("arch", c_uint32)]


class BinaryInfo(Structure):
    """Version 3."""

    _fields_ = [
        ("version", c_uint32),
        ("_align", c_uint32),
        ("backend", c_uint32),
        ("build", c_char_p),
        ("core_version", c_uint32 * 3),
        ("backend_version", c_uint32 * 3),
        ("soc_name", c_char_p),
        ("blob_version", c_uint32 * 3),
        ("blob_size", c_uint64),
        ("tensor_count", c_uint32),
        ("tensors", POINTER(Tensor)),
        ("graph_count", c_uint32),
        ("graphs", POINTER(GraphInfo)),
        ("platform", c_void_p),
        ("metadata_size", c_uint32),
        ("metadata", POINTER(ContextBlob)),
        ("soc_id", c_uint32),
    ]


class Event(Structure):
    _fields_ = [("type", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("text", c_char_p)]


class BackendProvider(Structure):
    _fields_ = [
        ("backend", c_uint32),
        ("name", c_char_p),
        ("version", c_uint32 * 3),
        ("backend_version", c_uint32 * 3),
        ("table", c_void_p * 49),
    ]


class SystemProvider(Structure):
    _fields_ = [("backend", c_uint32), ("name", c_char_p), ("version", c_uint32 * 3), ("table", c_void_p * 4)]


# (format, level, timestamp, va_list)
LogCallback = ctypes.CFUNCTYPE(None, c_char_p, c_uint32, c_uint64, c_void_p)

# Each function's slot in its table, then its parameters. All return 0 or an error code.
_P = c_void_p
BACKEND_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "backendCreate": (1, _P, _P, _P),
    "backendGetBuildId": (4, _P),
    "backendValidateOpConfig": (7, _P, Op),
    "contextCreate": (9, _P, _P, _P, _P),
    "contextGetBinarySize": (11, _P, _P),
    "contextGetBinary": (12, _P, _P, c_uint64, _P),
    "contextCreateFromBinary": (13, _P, _P, _P, _P, c_uint64, _P, _P),
    "graphCreate": (15, _P, c_char_p, _P, _P),
    "graphAddNode": (18, _P, Op),
    "graphFinalize": (19, _P, _P, _P),
    "graphRetrieve": (20, _P, c_char_p, _P),
    "graphExecute": (21, _P, _P, c_uint32, _P, c_uint32, _P, _P),
    "tensorCreateGraphTensor": (24, _P, _P),
    "logCreate": (25, LogCallback, c_uint32, _P),
    "profileCreate": (28, _P, c_uint32, _P),
    "profileGetEvents": (30, _P, _P, _P),
    "profileGetSubEvents": (31, c_uint64, _P, _P),
    "profileGetEventData": (32, c_uint64, _P),
    "deviceCreate": (40, _P, _P, _P),
}
SYSTEM_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "systemContextCreate": (0, _P),
    "systemContextGetMetadata": (2, _P, _P, c_uint64, _P),
}


def load_backend(path: str) -> dict[str, Any]:
    """The functions of a libQnnHtp.so, by name."""
    provider = _provider(path, "QnnInterface_getProviders", BackendProvider)
    if provider.backend != HTP_BACKEND:
        raise UnknownLayoutError(f"{path} is QNN backend {provider.backend}, not HTP")
    check_core_version(path, (provider.version[0], provider.version[1]))
    return _bind(provider, BACKEND_FUNCTIONS)


def load_system(path: str) -> dict[str, Any]:
    """The functions of a libQnnSystem.so, by name. What they return carries its own layout version."""
    provider = _provider(path, "QnnSystemInterface_getProviders", SystemProvider)
    if provider.version[0] != 1:
        raise UnknownLayoutError(f"{path} has system API {provider.version[0]}.{provider.version[1]}")
    return _bind(provider, SYSTEM_FUNCTIONS)


def check_core_version(path: str, version: tuple[int, int]) -> None:
    if not OLDEST_CORE <= version <= NEWEST_CORE:
        raise UnknownLayoutError(f"{path} has core API {version[0]}.{version[1]}")


def _provider(path: str, symbol: str, layout: Any) -> Any:
    get_providers = getattr(ctypes.CDLL(path), symbol, None)
    providers, count = POINTER(POINTER(layout))(), c_uint32()
    if get_providers is None or get_providers(byref(providers), byref(count)) or not count.value:
        raise OSError(f"{path}: not a QNN library: it has no working {symbol}")
    return providers[0].contents


def _bind(provider: Any, functions: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    return {
        name: ctypes.CFUNCTYPE(c_uint64, *parameters)(provider.table[slot])
        for name, (slot, *parameters) in functions.items()
    }
