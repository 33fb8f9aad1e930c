"""The contract that every command keeps. A name added to COMMANDS is tested here with no further edit."""

import re
import shlex
import shutil
import tomllib

import pytest
from typer.main import get_command

from rtdw_cli import __version__
from rtdw_cli.commands.main import COMMANDS, command_app
from tests.toolkit import ROOT, require
from tools import roff
from tools.man_pages import MAN, contexts

DATA_LIBRARIES = {"duckdb", "numpy", "pandas", "psycopg", "pyarrow", "sqlglot"}
each_command = pytest.mark.parametrize("name", COMMANDS)


def with_subcommands(name):
    return list(contexts(get_command(command_app(name)), f"rtdw-{name}"))


def manual(rtdw, page):
    require(shutil.which("man"), "man")
    shown = rtdw.shell(f"LC_ALL=C.UTF-8 MANWIDTH=200 man --warnings -l {shlex.quote(str(MAN / page))}")
    assert shown.stderr == ""
    return shown.stdout


def examples(context):
    _, _, block = (context.command.help or "").partition("Examples:\n")
    return [line.strip() for line in block.split("\n\n")[0].splitlines()]


@each_command
def test_both_spellings_give_the_same_help_with_no_data_library(rtdw, name):
    spaced = rtdw.shell(f"PYTHONPROFILEIMPORTTIME=1 rtdw {name} --help")
    assert spaced.stdout == rtdw.run(name, "-h").stdout
    assert spaced.stdout.startswith(f"Usage: rtdw-{name} ")
    assert re.search(rf"Examples:\n(.+\n)*.*rtdw-{name}\b", spaced.stdout)
    imported = set(re.findall(r"\| +(\w+)", spaced.stderr))
    assert "typer" in imported and not imported & DATA_LIBRARIES


@each_command
def test_a_usage_error_exits_2_and_makes_nothing(rtdw, name):
    refused = rtdw.run(name, "--no-such-option", status=2)
    assert refused.stdout == "" and "--no-such-option" in refused.stderr
    assert list(rtdw.folder.iterdir()) == []


@each_command
def test_the_shell_completes_options(rtdw, name):
    variable = f"_RTDW_{name.upper()}_COMPLETE"
    completed = rtdw.shell(f"{variable}=complete_bash COMP_WORDS='rtdw-{name} --he' COMP_CWORD=1 rtdw-{name}")
    assert "--help" in completed.stdout.split()


@each_command
def test_every_option_and_subcommand_is_explained(name):
    for context in with_subcommands(name):
        assert context.command.help, context.command_path
        unexplained = [each.name for each in context.command.params if not each.help and not each.hidden]
        assert unexplained == [], context.command_path


@each_command
def test_the_man_page_has_the_options_and_examples_as_typed(rtdw, name):
    page = manual(rtdw, f"rtdw-{name}.1")
    assert "EXIT STATUS" in page and "EXAMPLES" in page
    for context in with_subcommands(name):
        options = [flag for each in context.command.params if not each.hidden for flag in each.opts]
        for text in [context.command_path, *examples(context), *(flag for flag in options if flag[0] == "-")]:
            assert text in page, "run: make man"


def test_the_scripts_are_the_commands():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert set(scripts) == {"rtdw", *(f"rtdw-{name}" for name in COMMANDS)}


def test_rtdw_lists_and_completes_every_command(rtdw):
    shown = rtdw.shell("PYTHONPROFILEIMPORTTIME=1 rtdw --help")
    assert not set(re.findall(r"\| +(\w+)", shown.stderr)) & DATA_LIBRARIES
    completed = rtdw.shell("_RTDW_COMPLETE=complete_bash COMP_WORDS='rtdw ' COMP_CWORD=1 rtdw").stdout
    assert set(completed.split()) == set(COMMANDS)
    page = manual(rtdw, "rtdw.1")
    for name in COMMANDS:
        assert f"\n  {name} " in shown.stdout and f"rtdw-{name}(1)" in page


def test_rtdw_tells_its_version_and_refuses_an_unknown_command(rtdw):
    assert rtdw.shell("rtdw --version").stdout == f"rtdw {__version__}\n"
    assert "no-such-command" in rtdw.shell("rtdw no-such-command", status=2).stderr


def test_the_stream_page_has_all_the_code_of_its_source(rtdw):
    page = " ".join(manual(rtdw, "rtdw-stream.5").split())
    source = (ROOT / "docs" / "stream.md").read_text(encoding="utf-8")
    assert [code for code in re.findall(r"`([^`\n]+)`", source) if code not in page] == []


def test_help_text_is_never_taken_for_roff():
    assert roff.escape(".env\n.gz 'a' \\n") == "\\&.env\n\\&.gz \\(aqa\\(aq \\en"


SIGNAL_INSIDE_DUCKDB = """
import enum, os, signal, sys

def with_signal(cls, name, value, assign=enum.EnumType.__setattr__):
    if sys._getframe(1).f_code.co_name == "_call_with_frames_removed" and "_duckdb" in sys.modules:
        enum.EnumType.__setattr__ = assign
        os.kill(os.getpid(), signal.SIGTERM)
    assign(cls, name, value)

enum.EnumType.__setattr__ = with_signal  # DuckDB's native code calls this as it starts
"""


def test_a_signal_while_duckdb_is_imported_stops_in_good_order(rtdw):
    rtdw.load([{"_table": "t", "id": 1}])
    (rtdw.folder / "sitecustomize.py").write_text(SIGNAL_INSIDE_DUCKDB)
    stopped = rtdw.shell("PYTHONPATH=$PWD rtdw-query 'select 1'", status=143)
    assert stopped.stdout == stopped.stderr == ""
