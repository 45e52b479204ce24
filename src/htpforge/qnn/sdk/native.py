"""Calls into the QNN libraries: compose and compile, describe, load and execute. Runs in the worker only.

Graphs arrive as plain data (see `compiler.py`), so that the worker never imports numpy.
"""

import contextlib
import ctypes
import mmap
import os
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

from htpforge.qnn.sdk import capi

Plain = dict[str, Any]
_Begun = tuple[str, Plain, c_void_p, c_void_p, c_void_p]  # With the backend, the context and the graph.
_MEMORY = (
    "constant_bytes",
    "op_bytes",
    "io_bytes",
    "tensor_bytes",
    "spill_fill_bytes",
    "shared_weights_bytes",
)


class CallError(Exception):
    """A QNN function answered with an error code. Its reasons are in the log."""


class Library:
    """The libraries in one folder. `subject` says what the latest call was about, for errors."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.subject: Plain = {}
        self.messages: list[str] = []
        self._alive: list[Any] = []  # The library keeps pointers to what it is given.
        self._begun: _Begun | None = None
        self._loaded: dict[str, tuple[c_void_p, capi.GraphInfo]] = {}

    def build_id(self) -> str:
        found = c_char_p()
        self._call("backendGetBuildId", byref(found))
        return _text(found.value)

    def begin(self, name: str, target: Plain) -> None:
        """Create the first graph of the next `compile`, which is slow. That call reports any refusal."""
        with contextlib.suppress(CallError):
            self._begun = self._begin(name, target)
        self.subject = {}

    def compile(self, graphs: list[Plain], target: Plain) -> bytes:
        context = self._finalize(graphs, target, profiled=False)[0]
        size, written = c_uint64(), c_uint64()
        self._call("contextGetBinarySize", context, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call("contextGetBinary", context, buffer, size, byref(written))
        return bytes(memoryview(buffer)[: written.value])

    def estimate(self, graph: Plain, target: Plain) -> dict[int, int]:
        """The values of the compiler's profile, by the type of their events."""
        [profile] = self._finalize([graph], target, profiled=True)[1]
        return self._events("profileGetEvents", profile)

    def describe(self, binary: bytes) -> Plain:
        info = self._metadata(binary)
        return {
            "build": _text(info.build),
            "soc_id": info.soc_id,
            "arch": info.metadata.contents.arch if info.metadata_size else None,
            "graphs": [_describe_graph(graph) for graph in info.graphs[: info.graph_count]],
        }

    def load(self, binary: bytes) -> None:
        info = self._metadata(binary)
        backend, device = self._open([capi.soc_setting(info.soc_id)] if info.soc_id else [])
        context = c_void_p()
        self._call(
            "contextCreateFromBinary", backend, device, None, binary, len(binary), byref(context), None
        )
        for graph in info.graphs[: info.graph_count]:
            self._loaded[_text(graph.name)] = self._create("graphRetrieve", context, graph.name), graph

    def execute(self, graph: str, inputs: dict[str, bytes]) -> dict[str, bytes]:
        handle, info = self._loaded[graph]
        self.subject = {"graph": graph}
        given = (capi.Tensor * info.input_count)(*info.inputs[: info.input_count])
        wanted = (capi.Tensor * info.output_count)(*info.outputs[: info.output_count])
        results = {_text(tensor.name): ctypes.create_string_buffer(_bytes_in(tensor)) for tensor in wanted}
        for tensor in given:
            data = inputs[_text(tensor.name)]
            if len(data) != _bytes_in(tensor):  # The library would read past the end without a word.
                raise ValueError(f"{_text(tensor.name)} takes {_bytes_in(tensor)} bytes, not {len(data)}")
            _attach(tensor, data)
        for tensor in wanted:
            _attach(tensor, results[_text(tensor.name)])
        self._call("graphExecute", handle, given, len(given), wanted, len(wanted), None, None)
        return {name: buffer.raw for name, buffer in results.items()}

    def _finalize(self, graphs: list[Plain], target: Plain, *, profiled: bool) -> tuple[c_void_p, list[Any]]:
        """The context, and each graph's profile."""
        begun, self._begun = self._begun, None
        if begun is None or begun[:2] != (graphs[0]["name"], target):
            begun = self._begin(graphs[0]["name"], target)
        (backend, context, first), profiles = begun[2:], []
        for graph in graphs:
            handle = first if graph is graphs[0] else self._add_graph(context, graph["name"], target)
            self._compose(backend, handle, graph)
            self.subject = {"graph": graph["name"]}
            profiles.append(self._create("profileCreate", backend, capi.BASIC_PROFILE) if profiled else None)
            self._call("graphFinalize", handle, profiles[-1], None)
        self.subject = {}
        return context, profiles

    def _begin(self, name: str, target: Plain) -> _Begun:
        backend, device = self._open([capi.soc_setting(target["soc_id"])])
        sharing = [capi.weight_sharing_setting()] if target["share_weights"] else []
        context = self._create("contextCreate", backend, device, self._configs(sharing))
        return name, target, backend, context, self._add_graph(context, name, target)

    def _add_graph(self, context: c_void_p, name: str, target: Plain) -> c_void_p:
        self.subject = {"graph": name}
        settings = [
            capi.optimization_setting(target["optimization"]),
            capi.vtcm_setting(target["vtcm_mb"]),
            capi.threads_setting(target["threads"]),
        ]
        return self._create("graphCreate", context, name.encode(), self._configs(settings))

    def _events(self, function: str, parent: Any) -> dict[int, int]:
        ids, count, found = POINTER(c_uint64)(), c_uint32(), dict[int, int]()
        self._call(function, parent, byref(ids), byref(count))
        for each in ids[: count.value]:
            self._call("profileGetEventData", each, byref(event := capi.Event()))
            found |= {event.type: event.value} | self._events("profileGetSubEvents", each)
        return found

    def _compose(self, backend: c_void_p, handle: c_void_p, graph: Plain) -> None:
        """Tensor ids follow the order of creation and end up in the binary: this is model.cpp's order."""
        made: dict[str, capi.Tensor] = {}

        def create(tensor: Plain) -> capi.Tensor:
            if tensor["name"] not in made:
                if isinstance(tensor["data"], tuple):
                    tensor["data"] = _mapped(*tensor["data"])
                made[tensor["name"]] = struct = _tensor(tensor)
                self._call("tensorCreateGraphTensor", handle, byref(struct))
            return made[tensor["name"]]

        def array(names: list[str]) -> Any:
            return (capi.Tensor * len(names))(*(create(graph["tensors"][name]) for name in names))

        array(graph["inputs"])
        for node in graph["nodes"]:
            self.subject = {"graph": graph["name"], "node": node["name"]}
            inputs = array(node["inputs"])
            params = (capi.Param * len(node["params"]))()
            for param, (name, value) in zip(params, node["params"].items(), strict=True):
                param.name = name.encode()
                if "shape" in value:
                    param.is_tensor, param.value.tensor = 1, create(value)
                else:
                    param.value.scalar = capi.Scalar(value["dtype"], int.from_bytes(value["data"], "little"))
            outputs = array(node["outputs"])
            op = capi.Op(1, node["name"].encode(), capi.OP_PACKAGE, node["type"].encode())
            op.param_count, op.input_count, op.output_count = len(params), len(inputs), len(outputs)
            op.params, op.inputs, op.outputs = params, inputs, outputs
            self._alive.append(op)
            self._call("backendValidateOpConfig", backend, op)
            self._call("graphAddNode", handle, op)
        self._alive.append((graph, made))

    def _metadata(self, binary: bytes) -> capi.BinaryInfo:
        system = capi.load_system(os.path.join(self.folder, "libQnnSystem.so"))
        handle, found = c_void_p(), POINTER(capi.BinaryInfo)()
        self._alive.append(binary)
        code = system["systemContextCreate"](byref(handle))
        code = code or system["systemContextGetMetadata"](handle, binary, len(binary), byref(found))
        if code:
            raise CallError("systemContextGetMetadata", code)
        info = found.contents
        if info.version != 3:
            raise capi.UnknownLayoutError(f"the binary's metadata has version {info.version}")
        if info.backend != capi.HTP_BACKEND:
            raise capi.UnknownLayoutError(f"the binary is for QNN backend {info.backend}, not HTP")
        return info

    @cached_property
    def _functions(self) -> dict[str, Any]:
        return capi.load_backend(os.path.join(self.folder, "libQnnHtp.so"))

    def _open(self, device_settings: list[capi.Setting]) -> tuple[c_void_p, c_void_p]:
        libc = ctypes.CDLL(None)
        libc.vsnprintf.argtypes = [c_char_p, ctypes.c_size_t, c_char_p, c_void_p]

        def record(template: bytes, level: int, timestamp: int, arguments: int) -> None:
            line = ctypes.create_string_buffer(2048)
            libc.vsnprintf(line, len(line), template, arguments)
            self.messages.append(_text(line.value))

        callback = capi.LogCallback(record)
        self._alive.append(callback)
        log = self._create("logCreate", callback, capi.LOG_WARNINGS)
        backend = self._create("backendCreate", log, None)
        return backend, self._create("deviceCreate", log, self._configs(device_settings))

    def _configs(self, settings: list[capi.Setting]) -> Any:
        self._alive.append(capi.configs(settings))
        return self._alive[-1]

    def _create(self, function: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._call(function, *arguments, byref(handle))
        return handle

    def _call(self, function: str, *arguments: Any) -> None:
        self.messages.clear()
        if code := self._functions[function](*arguments):
            raise CallError(function, code & 0xFFFF)


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _mapped(path: str, offset: int, size: int) -> Any:
    return (ctypes.c_char * size).from_buffer(_map(path), offset)


@cache
def _map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _attach(tensor: capi.Tensor, buffer: Any) -> None:
    tensor.memory, tensor.data, tensor.size = 0, ctypes.cast(buffer, c_void_p).value, len(buffer)


def _bytes_in(tensor: capi.Tensor) -> int:
    size = max(1, int(f"{tensor.dtype & 0xFF:x}") // 8)
    for extent in tensor.dims[: tensor.rank]:
        size *= extent
    return size


def _tensor(tensor: Plain) -> capi.Tensor:
    shape, count = tensor["shape"], len(tensor["encoding"]) // ctypes.sizeof(capi.ScaleOffset)
    pairs = (capi.ScaleOffset * count).from_buffer_copy(tensor["encoding"])
    struct = capi.Tensor(version=2, name=tensor["name"].encode(), role=tensor["role"], dtype=tensor["dtype"])
    struct.rank, struct.dims = len(shape), (c_uint32 * len(shape))(*shape)
    struct.sparse_layout = capi.UNDEFINED
    if not pairs:
        struct.definition = struct.encoding = capi.UNDEFINED
    elif tensor["axis"] is None:
        struct.definition, struct.encoding = 1, capi.PER_TENSOR
        struct.quantization.per_tensor = pairs[0]
    elif steps := tensor.get("block_steps"):
        struct.definition, struct.encoding = 1, capi.LPBQ
        blocks = capi.BlockScales(tensor["axis"], pairs, len(steps) // len(pairs), 4, 0, steps)
        struct.quantization.in_blocks = ctypes.pointer(blocks)
    elif tensor.get("bits") == 4:
        struct.definition, struct.encoding = 1, capi.PER_AXIS_WITH_WIDTH
        scales = (ctypes.c_float * len(pairs))(*(pair.scale for pair in pairs))
        struct.quantization.narrow = capi.WidthAxisScales(4, tensor["axis"], len(pairs), scales)
    else:
        struct.definition, struct.encoding = 1, capi.PER_AXIS
        struct.quantization.per_axis = capi.AxisScaleOffset(tensor["axis"], len(pairs), pairs)
    if tensor["data"] is not None:
        _attach(struct, tensor["data"])
    return struct


def _describe_graph(graph: capi.GraphInfo) -> Plain:
    if graph.version not in (1, 2, 3):
        raise capi.UnknownLayoutError(f"the binary's graph metadata has version {graph.version}")
    blob = graph.blob.contents if graph.version == 3 and graph.blob_size else None
    has_sizes = blob and graph.blob_size >= ctypes.sizeof(blob) and blob.sizes_version == 2
    return {
        "name": _text(graph.name),
        "shared_weights_bytes": blob.shared_weights_bytes if blob and has_sizes else 0,
        "vtcm": blob.vtcm if blob else None,
        "optimization": blob.optimization if blob else None,
        "hvx_threads": blob.hvx_threads if blob else None,
        "memory": {name: getattr(blob, name) for name in _MEMORY} if has_sizes else None,
        "inputs": [_describe_tensor(tensor) for tensor in graph.inputs[: graph.input_count]],
        "outputs": [_describe_tensor(tensor) for tensor in graph.outputs[: graph.output_count]],
    }


def _describe_tensor(tensor: capi.Tensor) -> Plain:
    if tensor.version not in (1, 2):
        raise capi.UnknownLayoutError(f"the binary's tensor metadata has version {tensor.version}")
    encodings = {
        capi.PER_TENSOR: tensor.quantization.per_tensor,
        capi.PER_TENSOR_WITH_WIDTH: tensor.quantization.with_width,
    }
    pair = encodings.get(tensor.encoding)
    return {
        "name": _text(tensor.name),
        "dtype": tensor.dtype,
        "shape": tensor.dims[: tensor.rank],
        "encoding": {"scale": pair.scale, "offset": pair.offset} if pair else None,
    }
