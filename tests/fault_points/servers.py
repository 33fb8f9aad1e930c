"""Servers that a scene writes to or reads. Each has its contents copied to and from the scene's folder.

That folder is what a trial saves and restores, and where the scene looks at what was written.
"""

import json
import shutil
from contextlib import contextmanager

from pyarrow.fs import FileSelector

from tests import postgres_server
from tests.kafka_broker import Broker
from tests.minio_server import running_minio
from tests.toolkit import require


class Kafka:
    """$TOPIC is the address of a topic, whose messages are in topic.json."""

    def __init__(self, rtdw):
        self._rtdw, self._file = rtdw, rtdw.folder / "topic.json"

    def upload(self):
        self._broker = Broker()  # anew, since the mock can't delete a topic
        self._topic = "shop" if self._broker.is_mock else self._broker.new_topic()
        self._broker.send(self._topic, json.loads(self._file.read_text()) if self._file.exists() else [])
        self._rtdw.env["TOPIC"] = self._broker.url(self._topic)

    def download(self):
        self._file.write_text(json.dumps([each.decode() for each in self._broker.messages(self._topic)]))


class Bucket:
    """The objects of s3://lake are in lake/."""

    def __init__(self, rtdw, client):
        self._folder, self._client = rtdw.folder, client

    def upload(self):
        for name in self._names():
            self._client.delete_file(name)
        for path in filter(lambda path: path.is_file(), self._folder.glob("lake/**/*")):
            with self._client.open_output_stream(str(path.relative_to(self._folder))) as target:
                target.write(path.read_bytes())

    def download(self):
        shutil.rmtree(self._folder / "lake", ignore_errors=True)
        for name in self._names():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            with self._client.open_input_stream(name) as source:
                (self._folder / name).write_bytes(source.read())

    def _names(self):
        found = self._client.get_file_info(FileSelector("lake", recursive=True))
        return [each.path for each in found if each.is_file]


class Postgres:
    """$REPORTS is the address of a database, whose dump is reports.sql."""

    def __init__(self, rtdw, database):
        self._dump, self._database = rtdw.folder / "reports.sql", database
        self._rtdw, rtdw.env["REPORTS"] = rtdw, database.url

    def upload(self):
        self._database.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        if self._dump.exists():
            self._rtdw.shell(self._database.line("psql", "-v", "ON_ERROR_STOP=1", "-f", self._dump))

    def download(self):
        self._rtdw.shell(self._database.line("pg_dump", "-f", self._dump))


@contextmanager
def kafka(rtdw, folder):
    yield Kafka(rtdw)


@contextmanager
def kafka_with_clicks(rtdw, folder):
    """With no key, a doubled row shows."""
    (rtdw.folder / "topic.json").write_text(json.dumps([json.dumps({"page": n % 7}) for n in range(500)]))
    yield Kafka(rtdw)


@contextmanager
def bucket(rtdw, folder):
    with running_minio(folder / "minio", rtdw) as minio:
        yield Bucket(rtdw, minio.client)


@contextmanager
def postgres(rtdw, folder):
    require(postgres_server.programs(), "PostgreSQL")
    with postgres_server.running_server() as server:
        yield Postgres(rtdw, server.database())
