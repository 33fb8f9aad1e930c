"""A session on a Spark Connect server."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from rtdw_cli.errors import Failure, TryAgain, without_secrets
from rtdw_cli.extras import needs_extra
from rtdw_cli.lean_imports import let_pandas_in
from rtdw_cli.serving.publishing.manifest import Column
from rtdw_cli.serving.publishing.store import aws_keys

let_pandas_in()
warnings.filterwarnings("ignore", module="pyspark")  # about its own dependencies and settings
with needs_extra("spark", "pyspark"):
    from pyspark.errors import PySparkException
    from pyspark.sql.connect.client.retries import DefaultPolicy
    from pyspark.sql.connect.session import SparkSession

# Whatever the server's own settings are, the translation counts on these.
_SETTINGS = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.decimalOperations.allowPrecisionLoss": "false",
    "spark.sql.parquet.datetimeRebaseModeInRead": "CORRECTED",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.files.ignoreCorruptFiles": "false",
}
_RETRIES = 3  # the client's own policy tries for ten minutes


class Server:
    def __init__(self, address: str) -> None:
        self.name, *options = address.split(";")  # which may hold a token
        self._secrets = [value for option in options if len(value := option.partition("=")[2]) > len("false")]
        with self._explained():
            self._session = SparkSession(address)
            self._session.client.set_retry_policies([DefaultPolicy(max_retries=_RETRIES)])
            for name, value in _SETTINGS.items():
                self._session.conf.set(name, value)

    def close(self) -> None:
        """The server also stops the session's work."""
        with suppress(PySparkException):
            self._session.client.release_session()

    def show_files(self, view: str, files: Sequence[str], columns: Sequence[Column]) -> None:
        """A file from before a column was added lacks it, so the schema must be given."""
        schema = ", ".join(f"`{each.name.replace('`', '``')}` {each.delta_type}" for each in columns)
        paths = [re.sub(r"[][{}*?\\]", r"\\\g<0>", file) for file in files]  # Spark takes them for globs
        with self._explained():
            reader = self._session.read.schema(schema)
            self._name(
                reader.parquet(*paths) if paths else self._session.createDataFrame([], schema), view, columns
            )

    def show_rows(self, view: str, rows: Any, columns: Sequence[Column]) -> None:
        with self._explained():
            self._name(self._session.createDataFrame(rows), view, columns)

    def run(self, sql: str, tz: str) -> Any:
        """The result, as an Arrow table."""
        with self._explained():
            self._session.conf.set("spark.sql.session.timeZone", tz)
            return self._session.sql(sql).toArrow()

    @staticmethod
    def _name(frame: Any, view: str, columns: Sequence[Column]) -> None:
        frame.toDF(*(f"c{index}" for index in range(len(columns)))).createOrReplaceTempView(view)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not type(error).__module__.startswith(("pyspark", "grpc")):
                raise
            text = without_secrets(str(error).strip(), [*self._secrets, *aws_keys()])
            if re.search("UNAVAILABLE|RETRIES_EXCEEDED", text):
                raise TryAgain(f"no Spark Connect server answers at {self.name}.") from None
            is_absent = re.search("PATH_NOT_FOUND|FILE_NOT_EXIST|S3AFileSystem", text)
            remedy = (
                "Spark must be able to read the published files, at the same address." if is_absent else None
            )
            raise Failure(f"Spark: {text.splitlines()[0]}", remedy) from None
