"""The way to a webhook: direct, or through the proxy that HTTP_PROXY, HTTPS_PROXY and NO_PROXY choose."""

import re
from base64 import b64encode
from urllib.parse import unquote_to_bytes
from urllib.request import getproxies, proxy_bypass

from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util import Url, parse_url

_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")  # to a proxy, these would mean its own


class Route:
    def __init__(self, url: Url) -> None:
        """ValueError if the proxy is of a kind that can't be used."""
        self._url, self._proxy = url, _proxy_for(url)
        self.shown = f", through the proxy {self._proxy.netloc}" if self._proxy else ""
        self.path, self.headers = url.request_uri, {}  # of each request
        if self._proxy and url.scheme == "http":
            self.path = f"http://{url.netloc}{url.request_uri}"
            self.headers = login(self._proxy, "Proxy-Authorization")

    def connection(self, timeout: float) -> HTTPConnection:
        url, proxy = self._url, self._proxy
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        if proxy is None:
            return kind(_host(url), url.port or kind.default_port, timeout=timeout)
        connection = kind(_host(proxy), proxy.port or HTTPConnection.default_port, timeout=timeout)
        if url.scheme == "https":
            connection.set_tunnel(
                _host(url), url.port or kind.default_port, login(proxy, "Proxy-Authorization")
            )
        return connection


def login(url: Url, header: str) -> dict[str, str]:
    """A URL's user and password, as basic authentication."""
    if not url.auth:
        return {}
    user, _, password = url.auth.partition(":")
    return {header: f"Basic {b64encode(unquote_to_bytes(f'{user}:{password}')).decode()}"}


def _proxy_for(url: Url) -> Url | None:
    address = getproxies().get(url.scheme or "")
    if not address or _THIS_MACHINE.fullmatch(url.host or "") or proxy_bypass(url.netloc or ""):
        return None
    proxy = parse_url(address if "://" in address else f"http://{address}")
    if proxy.scheme != "http" or not proxy.host:
        raise ValueError
    return proxy


def _host(url: Url) -> str:
    return (url.host or "").strip("[]")
