"""The `yali` command. Each subcommand is one module with a function of its name."""

import sys

import typer

from ..errors import YaliError

app = typer.Typer(
    help="GPU all-reduce with every kernel in pure Python.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.callback()
def _group() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="yali")
    except (YaliError, ValueError) as error:
        sys.exit(f"yali: {error}")
