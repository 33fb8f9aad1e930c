"""Real MySQL and MariaDB servers on 127.0.0.1, for tests and benchmarks."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pymysql
from pymysql.constants import CLIENT

from tests.toolkit import ROOT, eventually

FLAVOURS = ("mariadb", "mysql")
_COMMON = [
    "--bind-address=127.0.0.1",
    "--log-bin=binlog",
    "--binlog-format=ROW",
    "--max-allowed-packet=256M",
    "--innodb-flush-log-at-trx-commit=0",
    "--sync-binlog=0",
    "--performance-schema=OFF",
]
_OWN = {
    "mariadb": ["--innodb-log-file-size=32M"],
    "mysql": ["--mysqlx=OFF", "--gtid-mode=ON", "--enforce-gtid-consistency=ON", "--innodb-doublewrite=OFF"],
}
_numbers = itertools.count(1)


def program(flavour):
    """The server's program, or None: $RTDW_TEST_MARIADB or $RTDW_TEST_MYSQL, else where .ci/run puts it."""
    usual = {"mariadb": "/usr/sbin/mariadbd", "mysql": ROOT / ".venv-mysql" / "bin" / "mysqld"}[flavour]
    return shutil.which(os.environ.get(f"RTDW_TEST_{flavour.upper()}", usual))


class MysqlServer:
    def __init__(self, flavour, folder, options):
        self.flavour, self.folder, self.data = flavour, folder, folder / "data"
        self.is_mariadb = flavour == "mariadb"
        self.options, self.process = list(options), None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._paths = ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={folder}"]
        self._paths += ["--user=root"] * (os.geteuid() == 0)
        if self.is_mariadb:
            setup = [
                "mariadb-install-db",
                *self._paths,
                "--auth-root-authentication-method=normal",
                "--skip-test-db",
            ]
        else:
            setup = [program(flavour), *self._paths, "--initialize-insecure", "--innodb-doublewrite=OFF"]
        subprocess.run(setup, check=True, capture_output=True)

    def start(self, *options):
        """The options count for this start only."""
        own = [f"--port={self.port}", f"--socket={self.folder}/socket", f"--server-id={self.port}"]
        command = [
            program(self.flavour),
            *self._paths,
            *own,
            *_COMMON,
            *_OWN[self.flavour],
            *self.options,
            *options,
        ]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        eventually(self._is_up)

    def stop(self, kill=False):
        (self.process.kill if kill else self.process.terminate)()
        self.process.wait()

    def database(self, name=None):
        name = name or f"shop{next(_numbers)}"
        Database(self, "mysql").execute(f"CREATE DATABASE `{name}` CHARACTER SET utf8mb4")
        return Database(self, name)

    def reset_log(self):
        is_old = self.is_mariadb or self.version < (8, 2)
        Database(self, "mysql").execute("RESET MASTER" if is_old else "RESET BINARY LOGS AND GTIDS")

    @property
    def version(self):
        return tuple(map(int, Database(self, "mysql").value("SELECT version()").split(".")[:2]))

    def _is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0 and Database(self, "mysql").value(
                "SELECT 1"
            )


class Database:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.url = self.url_for("root")

    def url_for(self, user):
        return f"mysql://{user}@127.0.0.1:{self.server.port}/{self.name}"

    @contextmanager
    def session(self):
        """Gives a function that runs statements, and returns the last one's rows."""
        address = {"host": "127.0.0.1", "port": self.server.port, "user": "root", "database": self.name}
        with pymysql.connect(
            **address, autocommit=True, ssl_disabled=True, client_flag=CLIENT.MULTI_STATEMENTS
        ) as connection:

            def run(statements):
                cursor = connection.cursor()
                cursor.execute(statements)
                rows = cursor.fetchall()
                while cursor.nextset():
                    rows = cursor.fetchall()
                return list(rows)

            yield run

    def execute(self, *statements):
        """All in one session."""
        with self.session() as run:
            return [run(statement) for statement in statements][-1]

    rows = execute

    def value(self, query):
        [(value,)] = self.rows(query)
        return value


def numbers(count):
    """A table of `n`, from 1 to a count of up to ten million, in SQL that both servers take."""
    digit = "(" + " UNION ALL ".join(f"SELECT {each} AS d" for each in range(10)) + ")"
    places = range(len(str(count - 1)))
    total = " + ".join(f"t{place}.d * {10**place}" for place in places)
    tables = ", ".join(f"{digit} t{place}" for place in places)
    return f"(SELECT {total} + 1 AS n FROM {tables} WHERE {total} < {count} ORDER BY 1) numbers"


@contextmanager
def running_server(flavour, *options):
    # A short path, since a socket's may have only some 100 characters.
    with tempfile.TemporaryDirectory(prefix="rtdw-mysql-") as folder:
        server = MysqlServer(flavour, Path(folder), options)
        try:
            server.start()
            yield server
        finally:
            if server.process:
                server.stop(kill=True)
