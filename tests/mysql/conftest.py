"""Fixtures that run each test on both servers."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.mysql.server import FLAVOURS, program, running_server
from tests.postgres.conftest import Pipeline
from tests.toolkit import require


@pytest.fixture(scope="session")
def started():
    """Gives a flavour's server, which is started once."""
    with ExitStack() as stack:

        @cache
        def server(flavour):
            require(program(flavour), flavour)
            return stack.enter_context(running_server(flavour))

        yield server


@pytest.fixture(params=FLAVOURS)
def server(request, started):
    return started(request.param)


@pytest.fixture
def db(server, rtdw):
    rtdw.env["HOME"] = str(rtdw.folder)  # away from the developer's ~/.my.cnf
    rtdw.env.pop("MYSQL_PWD", None)
    return server.database()


@pytest.fixture
def pipeline(rtdw, db):
    return Pipeline(rtdw, db)


@pytest.fixture
def setting(db):
    """Sets a global variable until the test ends."""
    before = {}

    def change(name, value):
        before.setdefault(name, db.value(f"SELECT @@global.{name}"))
        db.execute(f"SET GLOBAL {name} = {value!r}")

    yield change
    for name, value in before.items():
        db.execute(f"SET GLOBAL {name} = {value!r}")


def only_on(flavour):
    return pytest.mark.parametrize("server", [flavour], indirect=True)
