"""Writes man/ from the commands' help and docs/stream.md. With --check, only says which pages are stale."""

import argparse
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from rtdw_cli.commands.main import COMMANDS, command_app, toolkit_app
from rtdw_cli.errors import BadData, Failure, TryAgain, UsageError
from tools import roff

ROOT = Path(__file__).parent.parent
MAN = ROOT / "man"
Context = Any  # typer keeps its click private

_EXIT_STATUSES = {
    0: "Success, also when the reader of the output leaves early, as head does.",
    Failure.status: "Failure. The message on standard error says why, and what to do.",
    UsageError.status: "The command line is wrong.",
    BadData.status: "Bad data in the input.",
    TryAgain.status: "Another process was in the way. Run the same command again.",
    "128+N": "Stopped in good order by signal N.",
}
_ENVIRONMENT = {
    "RTDW_WAREHOUSE": "The warehouse folder, where -w names none. The default is ./warehouse.",
    "RTDW_TRACEBACK": "If set, an error also prints its traceback.",
    "NO_COLOR": "If set, output on a terminal has no colour.",
}


def contexts(command: Any, name: str, parent: Context = None) -> Iterator[Context]:
    """A command, and then all its subcommands."""
    context = command.context_class(command, info_name=name, parent=parent, **command.context_settings)
    yield context
    for subname, subcommand in getattr(command, "commands", {}).items():
        if not subcommand.hidden:
            yield from contexts(subcommand, subname, context)


def command_page(name: str) -> str:
    top, *subcommands = every = list(contexts(get_command(command_app(name)), f"rtdw-{name}"))
    details = [
        line
        for each in subcommands
        for line in (f".SS {roff.escape(each.command_path)}", *_description(each), *_parameters(each))
    ]
    mentioned = set(re.findall(r"\brtdw-(\w+)", " ".join(each.command.help or "" for each in every)))
    related = [f"rtdw-{other}(1)" for other in COMMANDS if other in mentioned - {name}]
    return _page(top, every, details, ["rtdw(1)", *related, "rtdw-stream(5)"])


def toolkit_page() -> str:
    top = next(contexts(get_command(toolkit_app()), "rtdw"))
    summaries = [(f"rtdw-{name}(1)", _paragraphs(get_command(command_app(name)))[0]) for name in COMMANDS]
    return _page(top, [top], roff.definitions(summaries), ["rtdw-stream(5)"])


def stream_page() -> str:
    _, text = (ROOT / "docs" / "stream.md").read_text(encoding="utf-8").split("\n", 1)
    body = [*roff.section("Description", roff.from_markdown(text)), *_see_also(["rtdw(1)", "rtdw-load(1)"])]
    return roff.page("rtdw-stream", 5, "the format of rows and changes that rtdw's commands pipe", body)


def _page(top: Context, every: list[Context], commands: list[str], see_also: list[str]) -> str:
    summary = " ".join(_paragraphs(top.command)[0].split()).removesuffix(".")
    synopsis = [
        f"{roff.bold(each.command_path)} {roff.escape(' '.join(each.command.collect_usage_pieces(each)))}"
        for each in every
    ]
    statuses = [(str(status), meaning) for status, meaning in _EXIT_STATUSES.items()]
    body = [
        *roff.section("Synopsis", ["\n.br\n".join(synopsis)]),
        *roff.section("Description", _description(top)),
        *roff.section("Options", _parameters(top)),
        *roff.section("Commands", commands),
        *roff.section("Examples", _examples(every)),
        *roff.section("Environment", roff.definitions(_ENVIRONMENT.items())),
        *roff.section("Exit status", roff.definitions(statuses)),
        *_see_also(see_also),
    ]
    return roff.page(top.command_path, 1, summary[0].lower() + summary[1:], body)


def _paragraphs(command: Any) -> list[str]:
    return re.split(r"\n *\n", inspect.cleandoc(command.help or "").partition("\f")[0])


def _description(context: Context) -> list[str]:
    lines = []
    for text in _paragraphs(context.command):
        if not text.startswith("\b\n"):
            lines += roff.paragraph(text)
        elif not text.startswith("\b\nExamples:"):
            lines += roff.verbatim(text.removeprefix("\b\n"))
    return lines


def _examples(every: list[Context]) -> list[str]:
    blocks = [
        textwrap.dedent(text.removeprefix("\b\nExamples:\n")).rstrip()
        for each in every
        for text in _paragraphs(each.command)
        if text.startswith("\b\nExamples:")
    ]
    return [line for block in blocks for line in roff.verbatim(block)]


def _parameters(context: Context) -> list[str]:
    command = context.command
    parameters = command.params if context.parent else command.get_params(context)  # --help is listed once
    return roff.definitions(filter(None, (each.get_help_record(context) for each in parameters)))


def _see_also(names: list[str]) -> list[str]:
    return roff.section("See also", [",\n".join(map(roff.bold, names))])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.man_pages", description=__doc__)
    parser.add_argument("--check", action="store_true")
    checking = parser.parse_args().check
    pages = {f"rtdw-{name}.1": command_page(name) for name in COMMANDS}
    pages |= {"rtdw.1": toolkit_page(), "rtdw-stream.5": stream_page()}
    written = {path.name: path.read_text() for path in MAN.glob("*.[1-9]")}
    stale = sorted(name for name in pages | written if pages.get(name) != written.get(name))
    if checking and stale:
        sys.exit(f"These man pages are stale: {', '.join(stale)}. Run: make man")
    for name in stale:
        if name in pages:
            (MAN / name).write_text(pages[name])
        else:
            (MAN / name).unlink()
        print(f"man/{name}")


if __name__ == "__main__":
    main()
