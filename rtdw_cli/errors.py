"""Failures that the user can act on. Each kind has its exit status."""

import re
from collections.abc import Iterable


class Failure(Exception):
    """Says where and why, and in `remedy` what to do."""

    status = 1

    def __init__(self, message: str, remedy: str | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy


class UsageError(Failure):
    status = 2


class BadData(Failure):
    status = 65


class TryAgain(Failure):
    status = 75


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """A library's or a server's complaint may quote what it was sent, or an address with its log-in."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):  # one may be part of another
        text = text.replace(secret, "***")
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)
