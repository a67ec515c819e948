"""A model's network as one ONNX file that needs nothing beside it."""

from pathlib import Path

from nearfar.backends import model_directory
from nearfar.backends.manifests import KeypointManifest
from nearfar.core.errors import UsageError
from nearfar.core.files import reject_overwrite
from nearfar.core.optional_dependencies import require_extra
from nearfar.core.outputs import check_outputs, write_output


def export_model(
    model: str | Path, out: Path, *, float32: bool = False, overwrite: bool = False
) -> None:
    """Write the network that nearfar runs, or with `float32` the one before quantization."""
    path = model_directory.find_model(model)
    if path is None:
        raise UsageError(
            f"no model {str(model)!r}: pass street, or a directory that training wrote"
        )
    reject_overwrite(out, path.iterdir())
    check_outputs([out], overwrite=overwrite)
    kind = model_directory.read_model_type(path)
    if float32 and kind == "keypoint":
        with require_extra("torch", "export in float32"):
            from nearfar.training.keypoint.export import export_float32_onnx
        content = export_float32_onnx(path, model_directory.read_manifest(path, KeypointManifest))
    else:
        manifest = model_directory.read_base_manifest(path)
        if model_directory.NETWORK not in manifest.sha256:
            raise UsageError(f"{path} holds a model of kind {kind!r}, which has no ONNX form")
        content = model_directory.verify_file(path, manifest, model_directory.NETWORK).read_bytes()
    with write_output(out, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(content)
