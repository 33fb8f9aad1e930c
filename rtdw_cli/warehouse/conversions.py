"""SQL that reads a stored value as the type that its column has come to have."""

from rtdw_cli.stream import types


def converted(value: str, held: str, wanted: str, via: str | None = None) -> str:
    """A value that was stored before its column's type changed."""
    if held == wanted:
        return value
    if wanted == types.TEXT:
        # Values that were equal must stay so, though one file has 1 and a later one 1.00.
        there = converted(value, held, via or held)
        if not via or types.widens(held, via):
            return _as_text(there, via or held)
        # This file may have come after the column became text, with values that never were of that type.
        survives = f"TRY({converted(there, via, held)}) = {value}"
        return f"CASE WHEN {survives} THEN {_as_text(there, via)} ELSE {_as_text(value, held)} END"
    if "blob" in (held, wanted):
        text = converted(value, held, types.TEXT)
        return f"from_base64({text})" if wanted == "blob" else converted(text, types.TEXT, wanted)
    if wanted == "timestamptz" and held in types.MOMENTS:
        return f"timezone('UTC', CAST({value} AS TIMESTAMP))"
    if held == "timestamptz":
        return converted(f"timezone('UTC', {value})", "timestamp", wanted)
    return f"CAST({value if types.widens(held, wanted) else converted(value, held, types.TEXT)} AS {wanted})"


def _as_text(value: str, type_: str) -> str:
    """As the stream spells it, so that a key which is sent again still finds its row."""
    text = f"CAST({value} AS VARCHAR)"
    if type_ == "blob":
        return f"to_base64({value})"
    if type_ in types.FLOATS:
        return f"regexp_replace({text}, '[.]0$', '')"
    if type_ == "timestamp":
        return f"regexp_replace({text}, ' ([0-9])', 'T\\1')"
    if type_ == "timestamptz":
        in_utc = _as_text(f"timezone('UTC', {value})", "timestamp")
        return f"({in_utc} || if(isfinite({value}), 'Z', ''))"
    return text
