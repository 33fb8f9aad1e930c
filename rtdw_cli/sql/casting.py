"""SQL for values that files and batches hold as text."""

from rtdw_cli.stream import types


def in_own_type(value: str, type_: str) -> str:
    if type_ in (types.stored_as(type_), types.UNKNOWN):
        return value
    return f"CAST({value}::JSON AS {type_})" if types.is_nested(type_) else f"CAST({value} AS {type_})"
