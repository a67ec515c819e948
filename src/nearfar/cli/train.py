"""`nearfar train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nearfar.cli.options import Overwrite, Threads
from nearfar.core.optional_dependencies import require_extra


def train(
    recipe: Annotated[
        str,
        Argument(
            help="finetune, orderer, pairs or psortnet; a YAML recipe; "
            "or a model whose recipe to follow."
        ),
    ],
    out: Annotated[
        Path, Option(help="The model directory to write. A stopped run resumes from it.")
    ],
    data: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]DATASET",
            help="Labelled data; may be repeated. NAME is its key in the recipe's sources.",
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change the recipe: schedule.steps=500."),
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda, cuda:N, or auto for a GPU if any.")] = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model, and write a directory that --model loads."""
    with require_extra("torch", "training"):
        from nearfar.training import recipes

        recipes.train_model(
            recipe,
            data or [],
            out,
            overrides=overrides or (),
            device=device,
            threads=threads,
            overwrite=overwrite,
        )
