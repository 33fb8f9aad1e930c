"""Features whose libraries are installed only on request."""

from collections.abc import Iterator
from contextlib import contextmanager

from rtdw_cli.errors import Failure


@contextmanager
def needs_extra(extra: str, *modules: str) -> Iterator[None]:
    """Around the import of any of `modules`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in modules:
            raise
        raise Failure(
            f"this needs rtdw's {extra} extra.", f"In rtdw's clone: pip install '.[{extra}]'"
        ) from None
