"""Failures that the user can act on. Each kind has its exit status."""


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
