"""Loads a transformers detector by hub id or directory. For the CPU, it is exported once."""

import hashlib
import logging
from importlib.metadata import version
from pathlib import Path

import orjson

from nearfar.backends.hub.download import resolve_directory
from nearfar.backends.openvino_engine import get_cache_directory
from nearfar.core.files import write_atomic
from nearfar.detectors.base import Detector
from nearfar.detectors.hub.exported_detr import BODY_FILE, HEAD_FILE, ExportedDetr, ProcessorConfig

# Increment it when the export or its record changes, so that every model is exported again.
_EXPORT_VERSION = 2
_RECORD_FILE = "export.json"
_EXPORT_LIBRARIES = ("nearfar", "onnx", "onnxscript", "openvino", "torch", "transformers")

logger = logging.getLogger("nearfar")


def load_hub_detector(
    name: str | Path, *, device: str = "cpu", threads: int | None = None
) -> Detector:
    source = resolve_directory(name)
    directory = get_cache_directory() / "hub" / _hash_text(str(source.resolve()))
    signature = _compute_signature(source)
    record = _read_record(directory, signature) if device == "cpu" else {}
    if record.get("config"):
        return ExportedDetr(directory, ProcessorConfig(**record["config"]), threads=threads)

    from nearfar.detectors.hub.torch_detector import TorchDetector

    detector = TorchDetector(str(name), source, device=device, threads=threads)
    if record or detector.model.device.type != "cpu":
        return detector

    from nearfar.backends.hub.onnx_export import ExportError
    from nearfar.detectors.hub.export import export_detector

    logger.warning("Preparing %s for the CPU. This is done once, and can take a minute.", name)
    config = None
    try:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            config = export_detector(detector, directory)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # The exporter can fail in any way on an unusual network.
            cause = error if isinstance(error, ExportError) else "it cannot be exported"
            logger.warning("%s runs in PyTorch, which is slower: %s", name, cause)
        record = {
            "signature": signature,
            "config": config and config.model_dump(),
            "state": _get_export_state(directory, succeeded=bool(config)),
        }
        write_atomic(directory / _RECORD_FILE, orjson.dumps(record))
    except OSError as error:
        logger.warning("%s runs in PyTorch, since the cache cannot be written: %s", name, error)
    return ExportedDetr(directory, config, threads=threads) if config else detector


def _read_record(directory: Path, signature: str) -> dict:
    """Return the record of the last export of `signature`. Its `config` is null if that failed."""
    try:
        record = orjson.loads((directory / _RECORD_FILE).read_bytes())
        state = _get_export_state(directory, succeeded=bool(record.get("config")))
    except (OSError, orjson.JSONDecodeError):
        return {}
    return record if (record.get("signature"), record.get("state")) == (signature, state) else {}


def _get_export_state(directory: Path, *, succeeded: bool) -> dict[str, int] | dict[str, str]:
    """A success is valid while its files are intact, and a failure until a library changes."""
    if succeeded:
        return {name: (directory / name).stat().st_size for name in (BODY_FILE, HEAD_FILE)}
    return {name: version(name) for name in _EXPORT_LIBRARIES}


def _compute_signature(source: Path) -> str:
    """Return a hash that changes when the weights or the config files change."""
    paths = sorted([*source.glob("*config.json"), *source.glob("*.safetensors")])
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return _hash_text(repr((_EXPORT_VERSION, files)))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:20]
