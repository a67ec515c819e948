"""A model directory: `model.json` describes the model, and the other files hold the network."""

import hashlib
from pathlib import Path
from typing import Any, TypeVar

import orjson

from nearfar.core.config import Settings, parse_settings
from nearfar.core.errors import UsageError
from nearfar.core.files import write_atomic

FORMAT = 1
BUNDLED = Path(__file__).parents[1] / "models"
MANIFEST = "model.json"
NETWORK = "network.onnx"
WEIGHTS = "weights.safetensors"
RECIPE = "recipe.yaml"


class Manifest(Settings):
    """The keys of every `model.json`. Each model type adds its own."""

    format: int = FORMAT
    kind: str
    sha256: dict[str, str] = {}  # noqa: RUF012


ManifestType = TypeVar("ManifestType", bound=Manifest)


def find_model(name: str | Path) -> Path | None:
    """Return the model directory for a bundled name or a path. `./street` is always a path."""
    for directory in (BUNDLED / name, Path(name)):
        is_bare_name = isinstance(name, str) and name.isidentifier()
        if (is_bare_name or directory == Path(name)) and (directory / MANIFEST).is_file():
            return directory
    return None


def read_model_type(directory: Path) -> str:
    return str(_read_json(directory).get("kind"))


def read_manifest(directory: Path, schema: type[ManifestType]) -> ManifestType:
    return parse_settings(schema, _read_json(directory), f"{directory} is corrupt: {MANIFEST}")


def read_base_manifest(directory: Path) -> Manifest:
    """Read only the keys that every model type has."""
    common = {
        key: value for key, value in _read_json(directory).items() if key in Manifest.model_fields
    }
    return parse_settings(Manifest, common, f"{directory} is corrupt: {MANIFEST}")


def write_manifest(directory: Path, manifest: Manifest, files: list[str]) -> None:
    """Write `manifest` with the checksums of `files`. Call it last: it completes the model."""
    with_checksums = manifest.model_copy(
        update={"sha256": {name: _hash_file(directory / name) for name in files}}
    )
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    write_atomic(
        directory / MANIFEST, orjson.dumps(with_checksums.model_dump(mode="json"), option=options)
    )


def verify_file(directory: Path, manifest: Manifest, name: str) -> Path:
    """Return the path of the file `name`, after verifying its checksum."""
    path = directory / name
    if not path.is_file():
        raise UsageError(f"{directory} is corrupt: {name} is missing")
    if _hash_file(path) != manifest.sha256.get(name):
        raise UsageError(
            f"{directory} is corrupt: {name} is not the file that {MANIFEST} describes"
        )
    return path


def _read_json(directory: Path) -> dict[str, Any]:
    try:
        content = orjson.loads((directory / MANIFEST).read_bytes())
    except (OSError, orjson.JSONDecodeError) as error:
        raise UsageError(f"{directory} is corrupt: {MANIFEST}: {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UsageError(f"{directory} is corrupt: {MANIFEST} states no format")
    if content["format"] > FORMAT:
        raise UsageError(
            f"{directory} has model format {content['format']}, and this nearfar reads up to "
            f"{FORMAT}: upgrade nearfar"
        )
    return content


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
