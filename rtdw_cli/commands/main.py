"""The entry point of `rtdw NAME` and of every `rtdw-NAME`."""

import gc
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rtdw_cli import __version__
from rtdw_cli.lean_imports import keep_pandas_out

if TYPE_CHECKING:
    import typer

# Each is a module here with a typer `app`, and a script in pyproject.toml.
COMMANDS = (
    "capture",
    "transform",
    "order",
    "load",
    "sweep",
    "query",
    "stage",
    "tail",
    "status",
    "agg",
    "mart",
    "watch",
    "trend",
    "dispatch",
    "cache",
    "admin",
)


def command_app(name: str) -> "typer.Typer":
    app: typer.Typer = importlib.import_module(f"rtdw_cli.commands.{name}").app
    return app


def toolkit_app() -> "typer.Typer":
    """All commands under one name, for help and completion."""
    import typer

    from rtdw_cli.commands.runtime import new_app

    app = new_app()

    def show_version(asked: bool) -> None:
        if asked:
            print(f"rtdw {__version__}")
            raise typer.Exit

    @app.callback(no_args_is_help=True)
    def rtdw(
        version: bool = typer.Option(False, "--version", callback=show_version, help="Show the version."),
    ) -> None:
        """A real-time data warehouse made of Unix commands.

        Each command runs as `rtdw NAME` or as `rtdw-NAME`.

        \b
        Examples:
          rtdw-capture postgres://db/shop -f | rtdw-load
          rtdw-query 'select city, sum(total) from orders group by 1'
        """

    for name in COMMANDS:
        each = command_app(name)
        if each.registered_callback:
            app.add_typer(each, name=name)
        else:
            app.registered_commands += each.registered_commands
    return app


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads would spin at start-up
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own holds on to 80 MB more
    keep_pandas_out()
    gc.set_threshold(20_000)  # imports alone would set off a hundred collections
    program, arguments = Path(sys.argv[0]).name, sys.argv[1:]
    name = program.removeprefix("rtdw-")
    if name not in COMMANDS and arguments and arguments[0] in COMMANDS:
        name, *arguments = arguments
    if name == "cache":
        from rtdw_cli.commands.cache_hit import exit_if_hit

        exit_if_hit(arguments)
    from rtdw_cli.commands.runtime import run

    if name in COMMANDS:
        run(command_app(name), f"rtdw-{name}", arguments)
    run(toolkit_app(), "rtdw", arguments)
