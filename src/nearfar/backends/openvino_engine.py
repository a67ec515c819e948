"""Runs an ONNX file on the CPU with OpenVINO."""

import copy
import ctypes
import hashlib
import os
import shutil
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, Self
from weakref import WeakSet

from numpy.typing import NDArray
from platformdirs import user_cache_path

from nearfar.core.errors import UsageError

# A network compiled for a static shape is an eighth faster, but takes a second and 30 MB.
_MAX_STATIC_SHAPES = 2
# With more inference streams, the single postprocessing thread is the bottleneck.
_MAX_STREAMS = 4

_Shapes = tuple[tuple[int, ...], ...]


def get_cache_directory() -> Path:
    return Path(os.environ.get("NEARFAR_CACHE") or user_cache_path("nearfar"))


def import_openvino() -> ModuleType:
    """Import OpenVINO without its model converter, which is slow to import and sends usage data.

    For the caller's own use, `openvino.convert_model` is imported on first access.
    """
    with _block_import("openvino.tools.ovc"):
        import openvino
    vars(openvino).setdefault("__getattr__", _import_converter)
    return openvino


def _import_converter(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    with _block_import("openvino_telemetry"):
        from openvino.tools.ovc import convert_model
    return convert_model


@contextmanager
def _block_import(name: str) -> Iterator[None]:
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules.get(name) is None:
            sys.modules.pop(name, None)


class _Runtime:
    """An engine's OpenVINO objects. They own threads, so they are valid in one process only."""

    def __init__(self, core: Any = None):
        openvino = import_openvino()
        self.core = core or openvino.Core()
        # OpenVINO makes its table of NumPy's types at first use, and deadlocks if two threads do.
        openvino.Type.u8.to_dtype()
        self.compiled: dict[Any, tuple[Any, list[str]]] = {}
        self.compile_lock = threading.Lock()
        _runtimes.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runtime, ()


def _reset_runtimes() -> None:
    for runtime in list(_runtimes):
        # Leaked, since their destructors would join threads that the forked child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((runtime.core, runtime.compiled)))
        vars(runtime).update(vars(_Runtime()))


_runtimes: WeakSet[_Runtime] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_runtimes)


class Engine:
    """An ONNX file as a function from its inputs to its outputs by name. It is thread-safe.

    Layers that are not quantized run in float32, since bfloat16 is too coarse for boxes and
    depth. `allow_bfloat16` uses it where it is the processor's default. The network is compiled
    with static shapes for the first input shapes, and once with dynamic shapes for all others.
    `any_shape` skips the static compilations, which suits a large network. A forked or unpickled
    engine loads the file again.
    """

    def __init__(
        self,
        path: Path,
        *,
        threads: int | None = None,
        allow_bfloat16: bool = False,
        any_shape: bool = False,
        cached: bool = True,
    ):
        self._path, self._allow_bfloat16, self._cached = path.absolute(), allow_bfloat16, cached
        self._max_static_shapes = 0 if any_shape else _MAX_STATIC_SHAPES
        self._runtime = _Runtime()
        self._settings: dict[str, Any] = {
            "PERFORMANCE_HINT": "LATENCY",
            # Pinned threads would compete with the thread that decodes the next image.
            "ENABLE_CPU_PINNING": False,
            **({"INFERENCE_NUM_THREADS": threads} if threads else {}),
        }
        self.stream_count = 1

    def split_into_streams(self) -> Self:
        """Return a copy that divides the cores among `stream_count` concurrent calls.

        Latency rises, and so does throughput, since the cores do not wait for each other.
        """
        cores = self._runtime.core.get_property("CPU", "RANGE_FOR_STREAMS")[1]
        engine = copy.copy(self)
        engine.stream_count = min(
            self._settings.get("INFERENCE_NUM_THREADS", cores), cores, _MAX_STREAMS
        )
        engine._settings = self._settings | {"NUM_STREAMS": engine.stream_count}
        engine._runtime = _Runtime(self._runtime.core)
        return engine

    def __call__(self, *inputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        shapes: Any = tuple(array.shape for array in inputs)
        compiled = self._runtime.compiled
        with self._runtime.compile_lock:
            if shapes not in compiled and len(compiled) >= self._max_static_shapes:
                shapes = None
            if shapes not in compiled:
                compiled[shapes] = self._create_requests(shapes)
            idle_requests, names = compiled[shapes]
        request = idle_requests.get()
        try:
            results = request.infer(inputs, share_inputs=True)
        finally:
            idle_requests.put(request)
        return dict(zip(names, results.to_tuple(), strict=True))

    def read_metadata(self) -> tuple[list[int | None], dict[str, str]]:
        """Return the first input's shape, with None for a dynamic axis, and the metadata."""
        with self._translate_errors():
            network = self._runtime.core.read_model(self._path)
        shape = [
            dimension.get_length() if dimension.is_static else None
            for dimension in network.input(0).partial_shape
        ]
        if not network.has_rt_info("framework"):
            return shape, {}
        metadata = network.get_rt_info("framework").astype(dict)
        return shape, {key: value.astype(str) for key, value in metadata.items()}

    def _create_requests(self, shapes: _Shapes | None) -> tuple[Any, list[str]]:
        with self._translate_errors():
            compiled = self._compile_network(shapes)
        idle_requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(self.stream_count):
            idle_requests.put(compiled.create_infer_request())
        return idle_requests, [output.any_name for output in compiled.outputs]

    def _compile_network(self, shapes: _Shapes | None) -> Any:
        core, cache = self._runtime.core, _create_cache_directory() if self._cached else None
        # The default on Arm is float16, whose range can overflow.
        use_bfloat16 = self._allow_bfloat16 and self._get_default_precision() == "bf16"
        settings = self._settings | {
            "INFERENCE_PRECISION_HINT": "bf16" if use_bfloat16 else "f32",
            "CACHE_DIR": str(cache or ""),
        }
        if shapes is None:
            return core.compile_model(self._path, "CPU", settings)
        if cache:
            # OpenVINO finds a file's compilation without parsing the file, which saves a fifth of
            # the command's time on one image.
            digest = hashlib.sha256(self._path.read_bytes())
            digest.update(f"{shapes}{import_openvino().__version__}".encode())
            cached_path = cache / digest.hexdigest() / "network.xml"
            # The cache may be full or read-only, or another process may be writing the entry.
            with suppress(OSError, RuntimeError):
                if not _get_checksum_path(cached_path).exists():
                    _replace_cache_entry(cached_path, self._read_reshaped(shapes))
                return core.compile_model(cached_path, "CPU", settings)
        return core.compile_model(self._read_reshaped(shapes), "CPU", settings | {"CACHE_DIR": ""})

    def _get_default_precision(self) -> str:
        return self._runtime.core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()

    def _read_reshaped(self, shapes: _Shapes) -> Any:
        network = self._runtime.core.read_model(self._path)
        network.reshape({index: list(shape) for index, shape in enumerate(shapes)})
        return network

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise UsageError(f"{self._path} cannot be run: {cause}") from None


def _create_cache_directory() -> Path | None:
    directory = get_cache_directory() / "compiled"
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None  # Without a writable cache, each start compiles the network.
    return directory


def _replace_cache_entry(path: Path, network: Any) -> None:
    """Write `network` to `path`. Its directory, which holds the weights too, appears atomically."""
    shutil.rmtree(path.parent, ignore_errors=True)
    with TemporaryDirectory(dir=path.parents[1]) as temporary:
        import_openvino().save_model(network, Path(temporary, path.name), compress_to_fp16=False)
        _get_checksum_path(Path(temporary, path.name)).touch()
        Path(temporary).rename(path.parent)


def _get_checksum_path(path: Path) -> Path:
    """Return the marker file that is named by the checksum of a cache entry's graph and weights."""
    files = sorted(path.parent.glob(f"{path.stem}.*"))
    return path.with_name("-".join(["crc", *(f"{zlib.crc32(f.read_bytes()):x}" for f in files)]))
