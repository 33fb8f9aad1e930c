"""A real PostgreSQL server on 127.0.0.1, for tests and benchmarks."""

import itertools
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "wal_level": "logical",
    "max_replication_slots": 20,
    "max_wal_senders": 20,
}
_numbers = itertools.count(1)


def programs():
    """The folder of the server's programs, or None: $RTDW_TEST_PG_BIN, else the newest of Debian's."""
    if named := os.environ.get("RTDW_TEST_PG_BIN"):
        return Path(named)
    found = [path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    return max(found, key=lambda path: float(path.parent.name), default=None)


class PostgresServer:
    def __init__(self, folder, settings, standby_of):
        self.folder, self.data = folder, folder / "data"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        if os.geteuid() == 0:  # the server refuses to run as root
            shutil.chown(folder, "postgres")
        if standby_of:  # a database, whose server has the physical slot "standby"
            self.run("pg_basebackup", "-D", self.data, "-d", standby_of.url, "-RN", "-cfast", "-Sstandby")
        else:
            self.run(
                "initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"
            )
        self.version = int((self.data / "PG_VERSION").read_text())
        settings = _SETTINGS | {"port": self.port, "unix_socket_directories": folder} | settings
        with (self.data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        rules = self.data / "pg_hba.conf"
        rules.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + rules.read_text())

    def run(self, program, *arguments):
        user = "postgres" if os.geteuid() == 0 else None
        subprocess.run(
            [programs() / program, *arguments], user=user, cwd="/", check=True, capture_output=True
        )

    def start(self):
        self.run("pg_ctl", "start", "-w", "-D", self.data, "-l", self.folder / "log")

    def stop(self, mode="fast"):
        self.run("pg_ctl", "stop", "-w", "-D", self.data, "-m", mode)

    def url(self, database, user="postgres"):
        return f"postgres://{user}@127.0.0.1:{self.port}/{database}"

    def database(self, options=""):
        name = f"shop{next(_numbers)}"
        Database(self, "postgres").execute(f"CREATE DATABASE {name} {options}")
        return Database(self, name)


class Database:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.url = server.url(name)
        self.socket_url = f"postgres://postgres@/{name}?host={server.folder}&port={server.port}"

    def connect(self, autocommit=True):
        return psycopg.connect(self.url, autocommit=autocommit, client_encoding="UTF8")

    def execute(self, *statements):
        """Each argument is a transaction."""
        with self.connect() as connection:
            for statement in statements:
                connection.execute(statement)

    def rows(self, query):
        with self.connect() as connection:
            return connection.execute(query).fetchall()

    def value(self, query):
        [(value,)] = self.rows(query)
        return value

    def line(self, program, *arguments):
        """The shell line that runs a client program, such as psql or pgbench, on this database."""
        return shlex.join(map(str, [programs() / program, *arguments, self.url]))

    def slots(self):
        return [name for (name,) in self.rows(f"SELECT slot_name FROM {self._own_slots}")]

    def traces(self):
        """What capture has on the server."""
        return self.slots() + [name for (name,) in self.rows("SELECT pubname FROM pg_publication")]

    def drop_slots(self):
        self.execute(
            f"SELECT pg_terminate_backend(active_pid, 10000) FROM {self._own_slots}",
            f"SELECT pg_drop_replication_slot(slot_name) FROM {self._own_slots} AND NOT temporary",
        )

    _own_slots = "pg_replication_slots WHERE database = current_database()"


@contextmanager
def running_server(standby_of=None, **settings):
    # Not under pytest's temporary folder, which the server's own user may not enter.
    with tempfile.TemporaryDirectory(prefix="rtdw-postgres-") as folder:
        server = PostgresServer(Path(folder), settings, standby_of)
        server.start()
        try:
            yield server
        finally:
            if (server.data / "postmaster.pid").exists():
                server.stop("immediate")
