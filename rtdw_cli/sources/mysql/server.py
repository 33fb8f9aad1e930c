"""Connections to the server, and its errors in our terms."""

import configparser
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qsl, unquote, urlsplit

import pymysql
from pymysql.constants import CLIENT
from pymysql.optionfile import Parser

from rtdw_cli.errors import Failure, TryAgain, UsageError

Row = tuple[Any, ...]

_PARAMETERS = ("socket", "ssl-mode", "ssl-ca", "ssl-cert", "ssl-key")
_TLS_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")
_CONNECT_SECONDS, _ANSWER_SECONDS = 20, 180
# Values are spelled one way, whatever the server's settings, and a slow reader may take any time.
_SETTINGS = """
    SET SESSION time_zone = '+00:00', sql_mode = '', sql_quote_show_create = 1, lock_wait_timeout = 60,
        sql_select_limit = 18446744073709551615, sql_big_selects = 1, completion_type = 'NO_CHAIN',
        net_write_timeout = 2147483, wait_timeout = 2147483, {time_limit} = 0;
    SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ
"""
_PASSING = {
    *(1040, 1203, 1226),  # too many connections, in all or of this user
    *(1047, 1053, 3032),  # a cluster's node is not ready, a shutdown, offline_mode
    *(1152, 1317, 1927, 3169, 4031),  # a killed connection or query
    *(0, 1158, 1159, 1160, 1161, 2003, 2006, 2013),  # a broken network
}
_WRONG_PASSWORD = (1045, 1698)


class Disconnected(TryAgain):
    """The server is out of reach, which may pass."""


class Connection:
    def __init__(self, link: "pymysql.Connection[pymysql.cursors.Cursor]") -> None:
        self.link = link
        version = self.value("SELECT version()")
        self.is_mariadb = "mariadb" in version.lower()
        self.version = tuple(map(int, re.findall(r"\d+", version)[:2]))

    def results(self, statements: str) -> list[list[Row]]:
        """Each statement's rows. They all go to the server at once."""
        cursor = self.link.cursor()
        cursor.execute(statements)
        results = [list(cursor.fetchall())]
        while cursor.nextset():
            results.append(list(cursor.fetchall()))
        return results

    def rows(self, query: str) -> list[Row]:
        return self.results(query)[-1]

    def value(self, query: str) -> Any:
        return self.rows(query)[0][0]

    def variables(self, *names: str) -> dict[str, str]:
        """Those of the global variables that this server has."""
        listed = ", ".join(f"'{name}'" for name in names)
        return {
            row[0]: row[1] for row in self.rows(f"SHOW GLOBAL VARIABLES WHERE variable_name IN ({listed})")
        }

    def literal(self, text: str) -> str:
        return self.link.escape(text)

    def microseconds(self) -> int:
        """The server's clock."""
        return int(self.value("SELECT unix_timestamp(now(6)) * 1000000"))


def quoted(*names: str) -> str:
    return ".".join("`" + name.replace("`", "``") + "`" for name in names)


class Server:
    """An address. A password that it leaves out is in $MYSQL_PWD or ~/.my.cnf."""

    def __init__(self, address: str) -> None:
        # No message quotes the address, since a misread one has its password in other parts.
        try:
            url = urlsplit(address)
            parameters = dict(parse_qsl(url.query, strict_parsing=True))
            port = url.port or 3306
            if not url.path[1:] or url.fragment or "@" in url.path or parameters.keys() - set(_PARAMETERS):
                raise ValueError
        except ValueError:
            raise UsageError(
                "SOURCE is not a valid MySQL address.",
                "Give mysql://USER@HOST:PORT/DATABASE. In a password, write / as %2F, ? as %3F, # as %23 "
                f"and % as %25.\nAfter a ? may come {', '.join(_PARAMETERS)}.",
            ) from None
        self.database = unquote(url.path[1:])
        saved = _saved_options()
        password = unquote(url.password or "") or os.environ.get("MYSQL_PWD") or saved.get("password", "")
        self._arguments: dict[str, Any] = {
            "host": url.hostname,
            "port": port,
            "unix_socket": parameters.get("socket"),
            "user": unquote(url.username or "") or saved.get("user"),
            "password": os.fsencode(password),
            **_tls(parameters),
        }

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        try:
            link = pymysql.connect(
                database=self.database,
                charset="utf8mb4",
                autocommit=True,
                client_flag=CLIENT.MULTI_STATEMENTS,
                connect_timeout=_CONNECT_SECONDS,
                read_timeout=_ANSWER_SECONDS,
                program_name="rtdw-capture",
                **self._arguments,
            )
        except pymysql.Error as error:
            raise _not_connected(error) from None
        if not self._arguments.get("ssl_disabled") and "ssl" not in self._arguments:
            # The driver would read the system's certificates anew for each connection, which takes 40 ms.
            used = cast(Any, link)
            is_tls = isinstance(used._sock, ssl.SSLSocket)
            self._arguments |= {"ssl": used.ctx} if is_tls else {"ssl_disabled": True}
        try:
            db = Connection(link)
            db.results(
                _SETTINGS.format(time_limit="max_statement_time" if db.is_mariadb else "max_execution_time")
            )
            yield db
        finally:
            with suppress(pymysql.Error):
                link.close()


@contextmanager
def explained() -> Iterator[None]:
    """Turns the driver's errors into ours."""
    try:
        yield
    except pymysql.Error as error:
        if code_of(error) in _PASSING:
            raise Disconnected(f"lost the connection to MySQL: {reason_of(error)}.") from None
        raise Failure(f"MySQL says: {reason_of(error)}.") from None


def code_of(error: pymysql.Error) -> int:
    return error.args[0] if error.args and isinstance(error.args[0], int) else 0


def reason_of(error: pymysql.Error) -> str:
    return " ".join(str(error.args[-1] if error.args else "").split()).rstrip(".") or "the server closed it"


def _not_connected(error: pymysql.Error) -> Failure:
    message = f"can't connect to MySQL: {reason_of(error)}."
    if code_of(error) in _WRONG_PASSWORD:
        return Failure(message, "Give the right password in MYSQL_PWD, in ~/.my.cnf or in the address.")
    if code_of(error) in _PASSING and "CERTIFICATE" not in message:
        return Disconnected(message, "Check the host and the port, and that the server is running.")
    return Failure(message)


def _saved_options() -> dict[str, str]:
    """The user and the password under [client] in ~/.my.cnf."""
    parser = Parser(strict=False)
    try:
        parser.read(Path("~/.my.cnf").expanduser())
    except (configparser.Error, ValueError):  # its message would quote a line
        raise UsageError("~/.my.cnf can't be read as an option file.") from None
    given = dict(parser.items("client")) if parser.has_section("client") else {}
    return {name: parser.get("client", name) for name in ("user", "password") if given.get(name)}


def _tls(parameters: dict[str, str]) -> dict[str, Any]:
    """The driver's arguments for TLS, with the modes of the mysql client."""
    implied = (
        "verify_ca" if "ssl-ca" in parameters else "required" if "ssl-cert" in parameters else "preferred"
    )
    mode = parameters.get("ssl-mode", implied).lower()
    if mode not in _TLS_MODES:
        raise UsageError(f"ssl-mode must be one of {', '.join(_TLS_MODES)}.")
    if mode in ("disabled", "preferred"):
        return {"ssl_disabled": mode == "disabled"}
    try:
        context = ssl.create_default_context(cafile=parameters.get("ssl-ca"))
        if "ssl-cert" in parameters:
            context.load_cert_chain(parameters["ssl-cert"], parameters.get("ssl-key"))
    except OSError as error:
        raise UsageError(f"can't read ssl-ca, ssl-cert or ssl-key: {error.strerror}.") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL makes for itself fail it
    context.check_hostname = mode == "verify_identity"
    if mode == "required":
        context.verify_mode = ssl.CERT_NONE
    return {"ssl": context}
