"""The manual's examples. A block marked `sh` is run, and a `text` block right after it is what it prints."""

import re
import shlex
import shutil

import pytest
from typer.main import get_command

from rtdw_cli.commands.main import COMMANDS, command_app
from tests.postgres_server import programs, running_server
from tests.toolkit import ROOT, require
from tools.man_pages import contexts

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
END = "-- end of block --\n"


def follow(rtdw, text):
    """Run a page's blocks in one shell, in what looks like a clone."""
    (rtdw.folder / "sample_data").symlink_to(ROOT / "sample_data")
    del rtdw.env["RTDW_WAREHOUSE"]
    blocks = re.findall(r"```sh\n(.*?)```(?:\n```text\n(.*?)```)?", text, re.S)
    (rtdw.folder / "page.sh").write_text("".join(f"{lines}echo '{END.strip()}'\n" for lines, _ in blocks))
    with (rtdw.folder / "printed").open("w+") as printed:
        shell = rtdw.start("bash -e -o pipefail page.sh", stdout=printed)
        try:
            assert shell.wait() == 0
        finally:
            rtdw.stop(shell)
        printed.seek(0)
        outputs = printed.read().split(END)[:-1]
    assert outputs == [expected for _, expected in blocks]


def test_the_tutorial(rtdw):
    require(programs(), "PostgreSQL")
    with running_server() as server:
        shop = server.database()
        rtdw.env["SHOP"] = shop.url
        follow(rtdw, (ROOT / "docs" / "tutorial.md").read_text())
        assert shop.traces() == []
    assert "210.00" in (rtdw.folder / "build" / "tutorial" / "revenue.html").read_text()


def test_the_cookbook(rtdw):
    require(shutil.which("jq") and shutil.which("sqlite3"), "jq or sqlite3")
    follow(rtdw, (ROOT / "docs" / "cookbook.md").read_text())


def test_the_readmes_first_steps(rtdw):
    steps = (ROOT / "README.md").read_text().partition("Then try it on a file:")[2].partition("\n## ")[0]
    follow(rtdw, steps.replace(". .venv/bin/activate\n", ""))


@pytest.fixture(scope="module")
def options():
    """By command and subcommand."""
    found = (
        context for name in COMMANDS for context in contexts(get_command(command_app(name)), f"rtdw-{name}")
    )
    return {
        context.command_path: [each for each in context.command.params if each.opts[0].startswith("-")]
        for context in found
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_uses_real_options_and_every_link_leads_somewhere(page, options):
    text = page.read_text()
    for block in re.findall(r"```(?:sh|bash|crontab)\n(.*?)```", text, re.S):
        lines = re.sub(r"<<'?(\w+)'?\n.*?\n\1\n", "\n", block, flags=re.S).replace("\\\n", "")
        lexer = shlex.shlex(lines.replace("\n", "\n;"), posix=True, punctuation_chars=True)
        lexer.whitespace_split, command = True, None
        for word in lexer:
            if f"{command} {word}" in options or word in options:
                command = word if word in options else f"{command} {word}"
            elif re.fullmatch(r"<?[|;&()]+", word):
                command = None
            elif command and re.match(r"--\w", word):
                known = {flag for each in options[command] for flag in (*each.opts, *each.secondary_opts)}
                assert word.partition("=")[0] in known | {"--help"}, f"{command} {word}"
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_command_and_page():
    readme = PAGES[0].read_text()
    assert set(re.findall(r"^\| `rtdw-(\w+)` \|", readme, re.M)) == set(COMMANDS)
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_a_short_flag_stands_for_one_thing(options):
    meanings = {}
    for each in (each for listed in options.values() for each in listed):
        for short in (flag for flag in each.opts if len(flag) == 2):
            meanings.setdefault(short, set()).add(max(each.opts, key=len))
    assert {short: longs for short, longs in meanings.items() if len(longs) > 1} == {
        "-q": {"--queries", "--rules"}  # a file of SQL
    }
