"""rtdw installed outside the checkout. To need no network, it borrows this environment's libraries."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions

import pytest

from rtdw_cli.commands.main import COMMANDS
from tests.toolkit import ROOT, require

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """What a clone would hold if everything here were committed."""
    require(shutil.which("git") and (ROOT / ".git").exists(), "git, with a checkout,")
    copy = tmp_path / "repository"
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    call("git", "init", cwd=copy)
    call("git", "add", ".", cwd=copy)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    call("git", *settings, "commit", "--no-verify", "-m", "Test", cwd=copy)
    return copy


def wheel(repository):
    call(sys.executable, "-m", "build", "--no-isolation", cwd=repository)  # by way of the sdist
    [built] = (repository / "dist").glob("*.whl")
    return shutil.move(built, repository.parent)


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_commands_and_man_pages_work(rtdw, repository, package):
    home = rtdw.folder / "installed"
    venv.create(home, symlinks=True)
    [site] = home.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(*PIP, "--python", home / "bin" / "python", *install, package(repository))
    shutil.rmtree(repository)
    rtdw.env["PATH"] = f"{home / 'bin'}{os.pathsep}{os.defpath}"
    rtdw.env.pop("MANPATH", None)

    assert rtdw.shell("python -c 'import rtdw_cli; print(rtdw_cli.__file__)'").stdout.startswith(str(site))
    assert {path.name for path in home.glob("bin/rtdw-*")} == {f"rtdw-{name}" for name in COMMANDS}
    rtdw.load([{"id": 1, "total": 5}, {"id": 2, "total": 7}], "--table", "orders", "--key", "id")
    rtdw.run("sweep")
    assert rtdw.value("select sum(total) from orders") == 12

    require(shutil.which("man", path=os.defpath), "man")
    assert "EXIT STATUS" in rtdw.shell("man rtdw-load").stdout
    assert rtdw.shell("man -w 5 rtdw-stream").stdout == f"{home}/share/man/man5/rtdw-stream.5\n"


def names(requirements):
    return {re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", each)[0]).lower() for each in requirements}


def imported_libraries():
    modules = set()
    for path in (ROOT / "rtdw_cli").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    return (
        {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"rtdw_cli", "_typeshed"}
    )


def test_every_imported_library_is_a_dependency_or_in_an_extra():
    extras = [
        each
        for extra, listed in PROJECT["optional-dependencies"].items()
        if extra != "dev"
        for each in listed
    ]
    declared = names([*PROJECT["dependencies"], *extras])
    providers = packages_distributions()
    installed = imported_libraries() & providers.keys()
    assert "duckdb" in installed
    assert {module for module in installed if not names(providers[module]) & declared} == set()


def test_what_make_installs_is_pinned():
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    wanted = names([*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]])
    assert wanted - names(pins) - {"rtdw"} == set()
