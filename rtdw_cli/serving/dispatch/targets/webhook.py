"""An HTTP POST for each message, signed as Standard Webhooks has it."""

import base64
import hmac
import re
import socket
import time
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException

import urllib3
from urllib3.connection import HTTPConnection

from rtdw_cli import __version__
from rtdw_cli.serving.dispatch.settings import Settings
from rtdw_cli.serving.dispatch.targets import Message, MessageTarget, Undelivered
from rtdw_cli.serving.dispatch.targets.deadline import Deadline
from rtdw_cli.serving.dispatch.targets.route import Route, login

_SECRET_PREFIX = "whsec_"
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
# These say that the message is at fault, where other statuses blame the server or how it is called.
_REFUSALS = (400, 413, 422)


class Webhook(MessageTarget):
    SETTINGS = ("batch", "secret", "headers")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        try:
            url = urllib3.util.parse_url(settings.reveal("webhook", settings.values["webhook"]))
            if url.scheme not in ("http", "https") or not url.host:
                raise ValueError
        except ValueError:
            raise settings.error("webhook", "expected a URL that begins with https:// or http://.") from None
        self.shown = f"webhook {url.scheme}://{url.netloc}"  # a path or a query often holds a token
        self._is_batched = settings.count("batch", 1) > 1
        self._secret = _secret(settings)
        self._headers = urllib3.HTTPHeaderDict(
            {"Content-Type": "application/json", "User-Agent": f"rtdw/{__version__}"}
        )
        self._headers.update(login(url, "Authorization"))
        try:
            self._route = Route(url)
        except ValueError:
            problem = f"{url.scheme.upper()}_PROXY must be a URL that begins with http://."
            raise settings.error("webhook", problem, "To go without it, name the host in NO_PROXY.") from None
        self._headers.update(self._route.headers)
        for name, given in settings.table("headers").items():
            value = settings.reveal("headers", given)
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                raise settings.error("headers", "a name must be one word, and a value one line of ASCII.")
            self._headers[name] = value
        self._connection: HTTPConnection | None = None
        # A socket's time-out is for each read, and so never ends an answer that trickles in.
        self._deadline = Deadline(self.timeout, self.close)

    def send(self, message: Message) -> None:
        lines = message.lines.splitlines()
        body = b"[" + b",".join(lines) + b"]" if self._is_batched or len(lines) > 1 else lines[0]
        headers = self._headers | self._identifying(message.key, body)
        began = time.monotonic()
        try:
            with self._deadline:
                status, pause = self._post(body, headers)
        except (OSError, HTTPException, urllib3.exceptions.HTTPError) as error:
            if self._connection:
                self._connection.close()
            is_late = time.monotonic() - began >= self.timeout
            reason = f"no answer in {self.timeout:g} s" if is_late else _reason(error)
            raise Undelivered(reason + self._route.shown) from None
        if not 200 <= status < 300:
            raise Undelivered(_status(status) + self._route.shown, pause, is_final=status in _REFUSALS)

    def close(self) -> None:
        if self._connection and (sock := self._connection.sock):
            with suppress(OSError), sock:
                sock.shutdown(socket.SHUT_RDWR)

    def _post(self, body: bytes, headers: urllib3.HTTPHeaderDict) -> tuple[int, float]:
        """The status, and the seconds of any Retry-After."""
        connection = self._connection
        if connection is None or not connection.is_connected:
            if connection:
                connection.close()
            self._connection = connection = self._route.connection(self.timeout)
            connection.connect()
        connection.request(
            "POST", self._route.path, body, headers, preload_content=False, decode_content=False
        )
        response = connection.getresponse()
        if connection.sock and response.length_remaining is not None and response.length_remaining < 1 << 16:
            response.drain_conn()
        else:  # the body is of no use, and may have no end
            response.close()
            connection.close()
        pause = 0.0
        with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            pause = urllib3.Retry(retry_after_max=2**31).get_retry_after(response) or 0
        return response.status, pause

    def _identifying(self, key: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        headers = {"Idempotency-Key": key, "webhook-id": key, "webhook-timestamp": now}
        if self._secret:
            digest = hmac.digest(self._secret, f"{key}.{now}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        return headers


def _secret(settings: Settings) -> bytes | None:
    if (given := settings.values.get("secret")) is None:
        return None
    if isinstance(given, str):
        remedy = 'Write secret = { env = "NAME" } or secret = { file = "PATH" }.'
        raise settings.error("secret", "a secret does not belong in this file.", remedy)
    text = settings.reveal("secret", given)
    encoded = text.removeprefix(_SECRET_PREFIX)
    with suppress(ValueError):
        if secret := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True):
            return secret
    remedy = f'To make one: echo "{_SECRET_PREFIX}$(openssl rand -base64 32)"'
    raise settings.error("secret", f"expected base64, with or without {_SECRET_PREFIX} before it.", remedy)


def _status(status: int) -> str:
    phrase = next((f" {each.phrase}" for each in HTTPStatus if each == status), "")
    return f"HTTP {status}{phrase}" + (", and redirects are not followed" if 300 <= status < 400 else "")


def _reason(error: BaseException) -> str:
    """In the system's words, since the library's and the server's may quote the URL."""
    cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
    if refusal := re.match(r"Tunnel connection failed: (\d+)", str(cause)):
        return _status(int(refusal[1]))
    return (cause.strerror if isinstance(cause, OSError) else None) or "no proper answer came"
