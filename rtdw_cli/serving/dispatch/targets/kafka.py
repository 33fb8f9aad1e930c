"""A Kafka topic as a target: the stream, one line a message, all in partition 0 so that order holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.serving.dispatch.settings import Settings
from rtdw_cli.serving.dispatch.targets import StreamTarget, Undelivered
from rtdw_cli.sources.kafka.cluster import Cluster
from rtdw_cli.sources.kafka.publisher import Publisher
from rtdw_cli.warehouse.catalog import Catalog


class Kafka(StreamTarget):
    SETTINGS = ("client",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        client = {
            name: value if isinstance(value, int | float) else settings.reveal("client", value)
            for name, value in settings.table("client").items()
        }
        address = settings.reveal("kafka", settings.values["kafka"])
        try:
            self._cluster = Cluster(address, client)
        except UsageError as error:
            raise settings.error("kafka", str(error), error.remedy) from None
        if len(self._cluster.topics) > 1:
            raise settings.error("kafka", "a subscription has one topic.")
        self._cluster.patience = self.timeout
        self.shown = str(self._cluster)
        self._wants_all = settings.values.get("from", "start") == "start"
        self._publisher: Publisher | None = None

    def resume(self, catalog: Catalog, source: str, after: int) -> int:
        self.close()
        with _retried():
            self._publisher = Publisher(self._cluster, source)  # first, to fence off a killed run's messages
            last = self._publisher.last_commit()
            if last is None and self._wants_all and not self._publisher.has_ever_been_written():
                return 0  # a new topic, or one made anew, whose readers would else get partial tables
        if last is None or self.is_resyncing:
            return after
        if last.source != source:
            raise Failure(
                f"{self.shown} has the stream of {last.source}.", "Give each subscription its own topic."
            )
        return int(last.position)

    def send(self, lines: bytes, seq: int | None) -> None:
        assert self._publisher
        with _retried():
            self._publisher.send(lines.split(b"\n")[:-1])

    def close(self) -> None:
        if self._publisher:
            self._publisher.abandon()


@contextmanager
def _retried() -> Iterator[None]:
    try:
        yield
    except TryAgain as error:
        raise Undelivered(str(error)) from None
