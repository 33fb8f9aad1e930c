"""`mask(value)`: a keyed hash, which unlike md5 can't be undone by trying every likely value."""

import hashlib

from rtdw_cli.errors import UsageError
from rtdw_cli.flow.transform import syntax
from rtdw_cli.flow.transform.rules import Rule
from rtdw_cli.sql.connection import Connection

_BLOCK_BYTES = 64


def define_mask(connection: Connection, rules: list[Rule], key: bytes | None) -> None:
    """HMAC-SHA256 of the value's text, in hex. Null stays null."""
    if not any("mask" in syntax.functions(rule.select) for rule in rules):
        return
    if not key:
        raise UsageError("mask() needs a secret key.", "Give one in $RTDW_MASK_KEY, or: --mask-key-file FILE")
    block = (hashlib.sha256(key).digest() if len(key) > _BLOCK_BYTES else key).ljust(_BLOCK_BYTES, b"\0")
    inner, outer = (f"unhex('{bytes(byte ^ pad for byte in block).hex()}')" for pad in (0x36, 0x5C))
    digest = f"sha256({outer} || unhex(sha256({inner} || encode(value::VARCHAR))))"
    connection.execute(f"CREATE MACRO mask(value) AS {digest}")
