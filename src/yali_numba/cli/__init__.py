"""The `yali` command. Each subcommand is one module with a function of its name."""

import sys
from typing import Annotated, Any

import typer

from .._version import __version__
from ..errors import YaliError
from .bench import bench
from .check import check
from .compile import compile
from .info import info
from .races import races
from .report import report
from .trace import trace
from .tune import tune

# Some versions of typer carry their own copy of click, and none names this class.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="GPU all-reduce with every kernel in pure Python.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"yali_numba {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Holds the options that come before a subcommand."""


for _command in info, check, bench, tune, trace, compile, races, report:
    app.command()(_command)


def main() -> None:
    """Every error that the user can fix is one line."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="yali", standalone_mode=False))
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "yali"
        print(f"yali: {error.format_message()} (see {command} --help)", file=sys.stderr)
        sys.exit(2)
    except typer.Abort:
        sys.exit(130)
    except (YaliError, ValueError) as error:
        sys.exit(f"yali: {error}")
