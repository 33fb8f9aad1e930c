"""Where tables are published: a folder, or a prefix on S3. Names are relative to it, with slashes."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from rtdw_cli import durable
from rtdw_cli.errors import UsageError
from rtdw_cli.faults import fault_point

_S3 = re.compile(r"s3a?://([A-Za-z0-9][\w.-]*(?:/[\w.=-]+)*)/*", re.ASCII)
_UPLOAD_BYTES = 8 << 20
_SECRETS = re.compile("AWS_.*(KEY|KEY_ID|TOKEN)")


class Store(Protocol):
    address: str  # in its one spelling

    def uri(self, name: str) -> str:
        """For deltalake."""

    def names(self, folder: str) -> list[str]:
        """What a folder holds; nothing, if there is none."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None:
        """Readers see the old contents or the new."""

    def take(self, file: Path, name: str) -> None:
        """Move a local file in, under a name that nobody reads yet. It is yet to `sync`."""

    def sync(self, names: Iterable[str]) -> None:
        """Make files, and the way to them, survive a power cut."""

    def is_torn(self, name: str) -> bool:
        """Whether a file that deltalake wrote has lost its end, to a power cut that came before `sync`."""

    def remove(self, name: str) -> None:
        """A file, or a folder if it is empty."""


def open_store(address: str) -> Store:
    """The address is never quoted in a refusal, since it may hold a password."""
    if match := _S3.fullmatch(address):
        return Bucket(f"s3://{match[1]}")
    if address.startswith("file:///"):
        address = unquote(address.removeprefix("file://"))
    elif "://" in address or not address:
        raise UsageError(
            "tables are published to a folder or to s3://BUCKET/PREFIX, and this address is neither.",
            "A prefix has letters, digits and . _ = - /. Keys and an endpoint go in the environment:\n"
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION, AWS_ENDPOINT_URL",
        )
    return Folder(Path(address).expanduser().resolve())


def aws_keys() -> list[str]:
    return [value for name, value in os.environ.items() if _SECRETS.fullmatch(name)]


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.address = str(root)

    def uri(self, name: str) -> str:
        return (self._root / name).as_uri()

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(f"{self._root}/{folder}")  # noqa: PTH208 (a Path for each costs far more)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        with durable.replacing(self._place(name)) as draft:
            durable.write(draft, data)

    def take(self, file: Path, name: str) -> None:
        fault_point("write", self._root / name)
        shutil.move(file, self._place(name))

    def sync(self, names: Iterable[str]) -> None:
        ways = {
            way: None for name in names for way in accumulate(name.split("/"), "{}/{}".format, initial=".")
        }
        durable.sync_all([self._root / way for way in ways])

    def is_torn(self, name: str) -> bool:
        with (self._root / name).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            return file.read(1) in (b"", b"\0")

    def remove(self, name: str) -> None:
        path = self._root / name
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif not any(path.iterdir()):
            path.rmdir()

    def _place(self, name: str) -> Path:
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


class Bucket:
    """Through deltalake's own client, so that one set of AWS_* variables serves the files and the log."""

    def __init__(self, address: str) -> None:
        self.address = address

    def uri(self, name: str) -> str:
        return f"{self.address}/{name}"

    def names(self, folder: str) -> list[str]:
        return [each.base_name for each in self._client.get_file_info_selector(folder, allow_not_found=True)]

    def read(self, name: str) -> bytes:
        return bytes(self._client.open_input_file(name).read())

    def write(self, name: str, data: bytes) -> None:
        self._upload(name, [data])

    def take(self, file: Path, name: str) -> None:
        with file.open("rb") as source:
            self._upload(name, iter(partial(source.read, _UPLOAD_BYTES), b""))
        file.unlink()

    def sync(self, names: Iterable[str]) -> None:
        """S3 has stored whatever it has acknowledged."""

    def is_torn(self, name: str) -> bool:
        return False

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._client.delete_file(name)

    def _upload(self, name: str, pieces: Iterable[bytes]) -> None:
        fault_point("write")
        target = self._client.open_output_stream(name)
        for piece in pieces:
            target.write(piece)
        fault_point("commit")
        target.close()  # only this makes the object, so a failure leaves none

    @cached_property
    def _client(self) -> Any:
        # Its public wrapper, DeltaStorageHandler, can't write under pyarrow 27.
        from deltalake._internal import DeltaFileSystemHandler

        return DeltaFileSystemHandler(self.address)
