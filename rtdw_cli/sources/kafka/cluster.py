"""A `kafka://` address, the clients that it makes, and their errors in our words."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from rtdw_cli.errors import Failure, TryAgain, UsageError

Client = TypeVar("Client", Consumer, Producer)

CONFIG_VARIABLE = "RTDW_KAFKA_CONFIG"
_ADDRESS = re.compile(
    r"kafka://(?:(?P<user>[^:@/?]*):(?P<password>[^/?]*)@)?(?P<brokers>[\w.:,\[\]-]+)"
    r"/(?P<topics>[\w.-]+(?:,[\w.-]+)*)/?(?:\?(?P<query>.*))?",
    re.ASCII | re.IGNORECASE,
)
_SECRET = re.compile(r"password|secret|\.pem$|passphrase|\.config$")
_PATIENCE = "rtdw.timeout.seconds"
_USUAL = {
    "client.id": "rtdw",
    "log_level": 0,  # its log would go to stderr; what matters in it also comes to `error_cb`
}
_READING = {
    "group.id": "rtdw",  # the client wants one, though capture neither joins it nor commits to it
    "fetch.queue.backoff.ms": 5,  # the default rests a second whenever the client's queue is full
    "fetch.wait.max.ms": 100,
}
_EXACT_READING = {
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
}
_PASSING = (
    *(KafkaError._TRANSPORT, KafkaError._ALL_BROKERS_DOWN, KafkaError._RESOLVE),
    *(KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT, KafkaError.REQUEST_TIMED_OUT),
    *(KafkaError.LEADER_NOT_AVAILABLE, KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.NOT_ENOUGH_REPLICAS),
)


class Cluster:
    """`kafka://[USER:PASSWORD@]HOST:PORT[,…]/TOPIC[,…][?SETTING=VALUE&…]`. No message shows a secret."""

    def __init__(self, address: str, settings: dict[str, Any] | None = None) -> None:
        if not (parts := _ADDRESS.fullmatch(address)):
            raise UsageError(
                "a Kafka address is kafka://HOST:PORT/TOPIC.",
                f"Settings follow a ?, or are in the file that ${CONFIG_VARIABLE} names.",
            )
        self.brokers, self.topics = parts["brokers"], list(dict.fromkeys(parts["topics"].split(",")))
        self._settings = _from_file() | _pairs((parts["query"] or "").split("&"), "the address", unquote)
        if parts["user"] is not None:
            self._settings["sasl.username"] = unquote(parts["user"])
            self._settings["sasl.password"] = unquote(parts["password"])
        self._settings |= settings or {}
        try:
            self.patience = float(self._settings.pop(_PATIENCE, 30))
        except ValueError:
            raise UsageError(f"{_PATIENCE} takes a number.") from None
        if "sasl.password" in self._settings and "security.protocol" not in self._settings:
            raise UsageError(
                "Kafka has a password but no security.protocol.", "Add ?security.protocol=SASL_SSL"
            )
        self._trouble: KafkaError | None = None

    def __str__(self) -> str:
        return f"kafka://{self.brokers}/{','.join(self.topics)}"

    def setting(self, name: str) -> object:
        return self._settings.get(name)

    def consumer(self, usual: dict[str, Any] | None = None, **fixed: Any) -> Consumer:
        """The user's settings beat the `usual` ones, but not those that exactness rests on."""
        return self._client(Consumer, _READING | (usual or {}), _EXACT_READING | fixed)

    def producer(self, usual: dict[str, Any]) -> Producer:
        return self._client(Producer, usual, {"enable.idempotence": True})

    def partitions(self, client: Consumer | Producer, topic: str, seconds: float | None = None) -> list[int]:
        found = client.list_topics(topic, timeout=seconds or self.patience).topics[topic]
        if found.error and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise Failure(f"Kafka at {self.brokers} has no topic {topic}.", "Create it, or check its name.")
        if found.error:
            raise KafkaException(found.error)
        return sorted(found.partitions)

    @contextmanager
    def explained(self, client: Consumer | Producer | None) -> Iterator[None]:
        """Raises `TryAgain` for what may pass, and `Failure` for the rest. This spends the `client`."""
        try:
            yield
        except KafkaException as raised:
            error: KafkaError = raised.args[0]
            if error.code() in _PASSING and client is not None:
                client.poll(0)  # brings the cause to `error_cb`
                error = self._trouble or error
            kind = (
                TryAgain
                if error.code() in _PASSING or error.retriable() or error.txn_requires_abort()
                else Failure
            )
            raise kind(f"{self}: {self._scrubbed(error)}") from None

    def _client(self, kind: type[Client], usual: dict[str, Any], fixed: dict[str, Any]) -> Client:
        # An empty setting takes back the usual one.
        settings = {
            name: value for name, value in (_USUAL | usual | self._settings | fixed).items() if value != ""
        }
        try:
            return kind(settings | {"bootstrap.servers": self.brokers, "error_cb": self._note})
        except KafkaException as error:
            raise UsageError(f"Kafka's client refuses a setting: {self._scrubbed(error.args[0])}") from None

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which only sums up those before it
            self._trouble = error

    def _scrubbed(self, error: KafkaError) -> str:
        text = str(error.str())
        for name, value in self._settings.items():
            if value and _SECRET.search(name):
                text = text.replace(str(value), "***")
        return text


def _from_file() -> dict[str, Any]:
    if not (name := os.environ.get(CONFIG_VARIABLE)):
        return {}
    lines = (line.strip() for line in Path(name).read_text("utf-8-sig").splitlines())
    return _pairs([line for line in lines if not line.startswith("#")], name, str.strip)


def _pairs(entries: list[str], place: str, clean: Callable[[str], str]) -> dict[str, Any]:
    pairs = [entry.partition("=") for entry in entries if entry]
    if not all(sign and re.fullmatch(r"[\w.]+\s*", name) for name, sign, _ in pairs):
        raise UsageError(f"{place}: each of Kafka's settings must be NAME=VALUE.")
    return {clean(name): clean(value) for name, _, value in pairs}
