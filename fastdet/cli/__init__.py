"""The `fastdet` command. Each subcommand imports what it needs when it runs, so `--help` never waits for torch."""

import io
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

from fastdet import __version__
from fastdet.cli import commands
from fastdet.cli.train import GroupedHelp, train
from fastdet.errors import FastdetError, naming_options_as_flags

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long option names short.
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(commands.demo)
app.command()(commands.check)
app.command(cls=GroupedHelp)(train)
app.command("eval")(commands.evaluate)
app.command()(commands.predict)
app.command()(commands.export)
app.command()(commands.info)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fastdet {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train, score, run and export SSD300 and YOLOv1 object detectors.

    \b
    Example: fastdet train my_data --out runs/first --backbone resnet18.a1_in1k --minutes 10
    """


def main(arguments: list[str] | None = None) -> None:
    """Runs a command and exits: 0 when it worked, 1 on bad input, 2 on wrong usage, 130 on Ctrl-C, 143 on SIGTERM."""
    # We report a bad file ourselves, by name; these libraries would add lines that do not say which.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    for name in ("tifffile", "PIL.TiffImagePlugin"):
        logging.getLogger(name).disabled = True
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal cannot show is no failure.
    try:
        with naming_options_as_flags(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            app(arguments, prog_name="fastdet")
    except (FastdetError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
