"""`nearfar export`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from nearfar.cli.options import Overwrite
from nearfar.core.errors import UsageError


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A bundled model, or a model directory.")],
    out: Annotated[
        str, Option(metavar="PATH", help="An .onnx file, or a directory for MODEL.onnx.")
    ] = ".",
    float32: Annotated[
        bool, Option("--float32", help="Without quantization, for GPUs. Needs the torch extra.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a plain ONNX file, decoding included, for other runtimes."""
    from nearfar.training import model_export

    file = Path(out)
    if file.is_dir() or out.endswith(("/", os.sep)):
        file /= f"{Path(model).resolve().name}.onnx"
    if file.suffix.lower() != ".onnx":
        raise UsageError(f"--out {out}: pass an .onnx file, or a directory that ends with /")
    model_export.export_model(model, file, float32=float32, overwrite=overwrite)
    echo(f"wrote {file}", err=True)
