"""A `kafka://` address, the clients that it makes, and their errors in our words."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from rtdw_cli.errors import Failure, TryAgain, UsageError, without_secrets
from rtdw_cli.sql.files import read_sql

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
_UNANSWERED = (
    KafkaError._TRANSPORT,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._RESOLVE,
    KafkaError._TIMED_OUT,
)
_PASSING = (
    *(KafkaError._MSG_TIMED_OUT, KafkaError._TIMED_OUT_QUEUE, KafkaError.REQUEST_TIMED_OUT),
    # While a partition or a coordinator moves to another broker:
    *(KafkaError.LEADER_NOT_AVAILABLE, KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.OFFSET_NOT_AVAILABLE),
    *(KafkaError.FENCED_LEADER_EPOCH, KafkaError.UNKNOWN_LEADER_EPOCH, KafkaError.KAFKA_STORAGE_ERROR),
    *(KafkaError.NOT_ENOUGH_REPLICAS, KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND),
    *(KafkaError.COORDINATOR_NOT_AVAILABLE, KafkaError.NOT_COORDINATOR, KafkaError._WAIT_COORD),
    # The brokers have forgotten a producer, as after a week of silence, and a new one will do:
    *(KafkaError.UNKNOWN_PRODUCER_ID, KafkaError.INVALID_PRODUCER_ID_MAPPING),
    *(KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER, KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT),
)
_FENCED = "Another run has this transactional.id, or this one stalled. Run just one."
_REMEDIES = {
    KafkaError._AUTHENTICATION: "Check security.protocol, sasl.mechanism, the user and the password.",
    KafkaError._SSL: "Check security.protocol and ssl.ca.location.",
    KafkaError._FENCED: _FENCED,
    KafkaError.INVALID_PRODUCER_EPOCH: _FENCED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: 'Set transactional.id to one that is allowed, or "".',
    KafkaError.INVALID_RECORD: "See that the topic is not compacted, and has no schema to check.",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "Set group.id to one that is allowed.",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "Have the cluster's operator give this user the topic.",
}


def is_about_group(error: KafkaError) -> bool:
    """A client that joins no group still looks for its coordinator, which the cluster need not allow."""
    return error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED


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
        self.patience = _seconds(self._settings.pop(_PATIENCE, 30))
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

    def producer(self, usual: dict[str, Any], fixed: dict[str, Any]) -> Producer:
        return self._client(Producer, usual, fixed)

    def partitions(self, client: Consumer | Producer, topic: str, seconds: float | None = None) -> list[int]:
        found = client.list_topics(topic, timeout=seconds or self.patience).topics[topic]
        self._trouble = None  # whatever it was, it has passed
        if found.error and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise Failure(f"Kafka at {self.brokers} has no topic {topic}.", "Create it, or check its name.")
        if found.error:
            raise KafkaException(found.error)
        return sorted(found.partitions)

    @contextmanager
    def explained(self, client: Consumer | Producer) -> Iterator[None]:
        """Raises `TryAgain` for what may pass, and `Failure` for the rest. This spends the `client`."""
        try:
            yield
        except KafkaException as raised:
            error: KafkaError = raised.args[0]
            if error.code() in _UNANSWERED:
                with suppress(KafkaException, SystemError):
                    client.poll(0)  # brings the cause to `error_cb`
                error = self._trouble or error
            remedy = _REMEDIES.get(error.code())
            may_pass = not remedy and (_may_pass(error) or error.txn_requires_abort())
            raise (TryAgain if may_pass else Failure)(f"{self}: {self._scrubbed(error)}", remedy) from None

    def why_silent(self) -> str:
        return f"{self} does not answer" + (f" ({self._scrubbed(self._trouble)})" if self._trouble else "")

    def _client(self, kind: type[Client], usual: dict[str, Any], fixed: dict[str, Any]) -> Client:
        # An empty setting takes back the usual one.
        settings = {
            name: value for name, value in (_USUAL | usual | self._settings | fixed).items() if value != ""
        }
        try:
            return kind(settings | {"bootstrap.servers": self.brokers, "error_cb": self._note})
        except (KafkaException, TypeError, ValueError) as error:
            raise UsageError(f"Kafka's client refuses a setting: {self._scrubbed(error.args[0])}") from None

    def _note(self, error: KafkaError) -> None:
        """One broker's refusal of a log-in tells more than another's silence."""
        if self._trouble is None or not _may_pass(error):
            self._trouble = error

    def _scrubbed(self, error: KafkaError | str) -> str:
        secrets = (str(value) for name, value in self._settings.items() if value and _SECRET.search(name))
        return without_secrets(error if isinstance(error, str) else str(error.str()), secrets)


def _may_pass(error: KafkaError) -> bool:
    return error.code() in _UNANSWERED + _PASSING or error.retriable()


def _seconds(setting: str | float) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(setting)) < math.inf:
            return min(seconds, 86_400)
    raise UsageError(f"{_PATIENCE} takes a number above 0.")


def _from_file() -> dict[str, Any]:
    if not (name := os.environ.get(CONFIG_VARIABLE)):
        return {}
    lines = (line.strip() for line in read_sql(Path(name)).splitlines())
    return _pairs([line for line in lines if not line.startswith("#")], name, str.strip)


def _pairs(entries: list[str], place: str, clean: Callable[[str], str]) -> dict[str, Any]:
    pairs = [entry.partition("=") for entry in entries if entry]
    if not all(sign and re.fullmatch(r"[\w.]+\s*", name) for name, sign, _ in pairs):
        raise UsageError(f"{place}: each of Kafka's settings must be NAME=VALUE.")
    return {clean(name): clean(value) for name, _, value in pairs}
