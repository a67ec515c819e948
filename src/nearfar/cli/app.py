"""The `nearfar` command. Each command defers its heavy imports, so that help is fast."""

import sys
from typing import Annotated

import typer

from nearfar.cli import context
from nearfar.cli.eval import evaluate
from nearfar.cli.export import export
from nearfar.cli.order import order
from nearfar.cli.output import forward_library_logs, log_message
from nearfar.cli.predict import predict
from nearfar.cli.refine import refine
from nearfar.cli.train import train
from nearfar.core.errors import InputError, NearfarError

app = typer.Typer(
    help="Detect the objects in an image, and order them by depth.",
    no_args_is_help=True,
    add_completion=False,
    # At 80 columns, the panels of rich help leave an option's text three words per line.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(predict)
app.command()(order)
app.add_typer(context.app, name="context")
app.command()(refine)
app.command()(train)
app.command("eval")(evaluate)
app.command()(export)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"nearfar {version('nearfar')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Exit with status 0, with 1 if an input failed, or with 2 for a usage error."""
    try:
        with forward_library_logs():
            app(prog_name="nearfar")
    except (NearfarError, OSError) as error:
        log_message(f"error: {error}")
        sys.exit(1 if isinstance(error, InputError | OSError) else 2)
    except MemoryError:
        log_message("error: out of memory: split the input into smaller parts")
        sys.exit(1)
