"""The `autotune` command: arguments in, a call to the API, a report out."""

from __future__ import annotations

import io
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from autotune._version import __version__
from autotune.cli import console, inspect, produce
from autotune.errors import AutotuneError

COMMANDS = (produce.tune, produce.build, inspect.verify, inspect.explain, inspect.doctor)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"autotune {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find the fastest mixed-precision engine that stays within an error budget.

    Start with: autotune model.onnx --max-err 1e-3 --data samples.npz
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0 if the budget is met, 1 if not, 2 for bad input, 3 for any other failure."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    known = {"-h", "--help", "--version", *(command.__name__ for command in COMMANDS)}
    if arguments and arguments[0] not in known:
        arguments.insert(0, "tune")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="autotune")
    except AutotuneError as error:
        console.say(f"error: {error}", "red")
        sys.exit(error.exit_status)
    except Exception:
        traceback.print_exc()  # a bug, which must not pass for a missed budget
        sys.exit(AutotuneError.exit_status)
    sys.exit(0)
