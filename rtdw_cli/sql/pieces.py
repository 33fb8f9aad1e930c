"""A text of SQL, cut at its `-- name: X` lines and its semicolons, as DuckDB's tokenizer finds them."""

import re
from collections.abc import Iterator
from itertools import dropwhile, pairwise
from typing import NamedTuple

import duckdb

from rtdw_cli.errors import UsageError

_NAME = re.compile(r"--\s*name\s*:(.*)", re.IGNORECASE | re.DOTALL)
_COMMENT_MARK = re.compile(r"/\*|\*/")


class Token(NamedTuple):
    text: str  # with the space after it
    line: int
    is_comment: bool
    begins_line: bool

    @property
    def is_unclosed(self) -> bool:
        marks = _COMMENT_MARK.findall(self.text) if self.text.startswith("/*") else []
        return marks.count("/*") > marks.count("*/")


class Piece(NamedTuple):
    name: str | None
    line: int  # of its name, if it has one
    tokens: list[Token]

    @property
    def code(self) -> list[Token]:
        """Without the comments that come first."""
        return list(dropwhile(lambda token: token.is_comment, self.tokens))

    @property
    def without_comments(self) -> str:
        return "".join(
            " " + text.removeprefix(text.rstrip()) if is_comment else text
            for text, _, is_comment, _ in self.tokens
        ).strip()


def split(text: str, origin: str, at_semicolons: bool = True) -> Iterator[Piece]:
    """A name has its line to itself, or follows a semicolon. A piece with no name may have no code either."""
    piece, previous = Piece(None, 1, []), ""
    for token in _tokens(text):
        if token.is_unclosed:  # it would hide all that follows
            raise UsageError(f"{origin}:{token.line}: this comment never ends.", "Close each /* with */")
        named = _NAME.match(token.text) if token.begins_line or previous.startswith(";") else None
        if named or (at_semicolons and token.text.startswith(";")):
            yield _checked(piece, origin)
            piece = Piece(named[1].strip() if named else None, token.line, [])
        else:
            piece.tokens.append(token)
        previous = token.text
    yield _checked(piece, origin)


def joined(tokens: list[Token]) -> str:
    return "".join(token.text for token in tokens)


def _checked(piece: Piece, origin: str) -> Piece:
    if piece.name == "":
        raise UsageError(f"{origin}:{piece.line}: this line names nothing.", "Write: -- name: big_orders")
    if piece.name and not piece.code:
        raise UsageError(f"{origin}:{piece.line}: {piece.name} has no SQL.")
    return piece


def _tokens(text: str) -> Iterator[Token]:
    data = text.encode()  # DuckDB counts bytes
    bounds = [(0, None), *duckdb.tokenize(text), (len(data), None)]
    line, begins_line = 1, True
    for (start, kind), (stop, _) in pairwise(bounds):
        written = data[start:stop].decode()
        if kind is not None:
            yield Token(written, line, kind == duckdb.token_type.comment, begins_line)
            begins_line = written.rstrip(" \t").endswith("\n")
        line += written.count("\n")
