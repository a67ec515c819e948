"""Resolves a hub id or a path to a directory of configs and safetensors, without PyTorch."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from nearfar.core.errors import UsageError
from nearfar.core.optional_dependencies import require_extra

CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Pickles and code are never downloaded.
_ALLOWED_FILES = [
    CONFIG,
    "*processor_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def is_hub_model(name: str | Path) -> bool:
    """Return whether `name` is a transformers directory, or could be a hub id."""
    if Path(name).exists():
        return (Path(name) / CONFIG).is_file()
    if Path(name).suffix.lower() in (".onnx", ".pt", ".pth"):
        return False
    # If `runs` exists, `runs/door` is a mistyped path, and must not be sent to the hub.
    return (
        isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).parent.exists()
    )


def prepare_hub_import(name: str | Path) -> None:
    """Check for the torch extra and disable telemetry. Call it before importing transformers."""
    with require_extra("torch", f"the model {name}"):
        for package in ("torch", "transformers"):
            if find_spec(package) is None:  # Importing them takes seconds.
                raise ModuleNotFoundError(name=package)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if constants := sys.modules.get("huggingface_hub.constants"):
        constants.HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]


def resolve_directory(name: str | Path) -> Path:
    """Return the model's directory. The hub is contacted only if the model is not cached."""
    prepare_hub_import(name)
    directory = Path(name) if Path(name).is_dir() else _download_snapshot(str(name))
    if not (directory / CONFIG).is_file():
        raise UsageError(f"{name} is not a transformers model: it has no {CONFIG}")
    if not _has_weights(directory):
        raise UsageError(
            f"{name} has no model.safetensors, and nearfar never opens pickled weights: "
            "if you trust them, load them in transformers and call save_pretrained"
        )
    return directory


def summarize_error(error: Exception) -> str:
    """Return the first line of a library's error message, or the error's type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _download_snapshot(hub_id: str) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    if not _HUB_ID.fullmatch(hub_id):
        raise UsageError(f"{hub_id!r} is neither a directory nor a hub id such as owner/name")
    try:
        config = try_to_load_from_cache(hub_id, CONFIG)
        if isinstance(config, str) and _is_complete(Path(config).parent):
            return Path(config).parent
        return Path(snapshot_download(hub_id, allow_patterns=_ALLOWED_FILES))
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "check its spelling, or log in if it is private"
    except Exception as error:  # The errors of the hub's HTTP clients share no base class.
        cause = f"check its spelling and your connection ({summarize_error(error)})"
    raise UsageError(
        f"{hub_id!r} is not a directory, and the Hugging Face Hub did not return it: {cause}"
    )


def _has_weights(directory: Path) -> bool:
    return any(directory.glob("model*.safetensors"))


def _is_complete(directory: Path) -> bool:
    """Return whether the download is complete. A shard's name includes the shard count."""
    shard_counts = [path.stem.partition("-of-")[2] for path in directory.glob("model*.safetensors")]
    has_all_shards = bool(shard_counts) and len(shard_counts) >= int(max(shard_counts) or 1)
    return has_all_shards and any(directory.glob("*processor_config.json"))
