"""Effects as lines. A column that is only passed on is spelled as it came, whatever it holds."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.flow.transform.effects import Effect
from rtdw_cli.flow.transform.evaluation import Result
from rtdw_cli.flow.transform.images import Changes, cells_at, take
from rtdw_cli.flow.transform.plan import Output
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices, mask, offsets_of, spread, strings
from rtdw_cli.stream.cells import STRING, Cells
from rtdw_cli.stream.events import OPS
from rtdw_cli.stream.spelling import Piece, as_text, concatenate, json_pieces, quoted

_ENDS_A_VALUE = ~np.isin(np.arange(256), list(b"{ \t\r"))


@dataclass(frozen=True)
class Speller:
    """For one rule's output."""

    table: str | None
    declared: frozenset[str]  # by a schema line; other columns must show their kind, as in any JSON
    copied: int | None  # if the rule only adds columns, how many come before those

    def lines(self, changes: Changes, effect: Effect) -> list[tuple[Indices, pa.StringArray]]:
        """The lines, with the rows that they come of."""
        result, parts = effect.result, []
        if self.copied is not None and effect.op is None:
            simple = result.without(np.flatnonzero(changes.is_elaborate))
            if len(simple.rows):
                parts.append((simple.rows, self._extended(changes, simple)))
            if len(simple.rows) == len(result.rows):
                return parts
            result = result.without(simple.rows)
        return [*parts, (result.rows, self._whole(changes, effect, result))] if len(result.rows) else parts

    def _extended(self, changes: Changes, result: Result) -> pa.StringArray:
        lines, rows = changes.lines, result.rows
        if not (added := self._members(result, result.outputs[self.copied :])):
            return take(lines, rows)
        data, offsets = np.frombuffer(lines.buffers()[2], np.uint8), offsets_of(lines)
        braces = offsets[1:][rows] - 2
        if (data[braces] == ord("}")).all() and _ENDS_A_VALUE[data[braces - 1]].all():
            # Seen as alternate bodies and ends, the lines lose their ends in the copy that picks them.
            cuts = np.repeat(offsets.astype(np.int64), 2)[1:]
            cuts[1::2] -= 2
            return concatenate([strings(data, cuts).take(2 * rows), *added, "}\n"])
        lines = take(lines, rows)
        members = pc.replace_substring_regex(lines, r"^\s*\{\s*(.*?)\s*\}\s*$", r"\1")
        return _objects(
            [pc.if_else(pc.equal(members, ""), "", concatenate([",", members])), *added], len(lines), "\n"
        )

    def _whole(self, changes: Changes, effect: Effect, result: Result) -> pa.StringArray:
        rows = result.rows
        pieces: list[Piece] = [f',"_table":{_json(self.table)}'] if self.table else []
        for name in ("_op", "_tx", "_ts"):
            if name == "_op" and effect.op is not None:
                pieces.append(f',"_op":"{OPS[effect.op]}"')
            elif name in changes.stamps:
                cells = cells_at(changes.stamps[name], rows)
                pieces += _optional([f',"{name}":', *_as_sent(cells)], cells.values)
        pieces += self._members(result, result.outputs)
        olds = [
            spread(_objects(self._members(old, old.outputs), len(old.rows)), old.rows, len(changes.lines))
            for old in effect.before
            if len(old.rows)
        ]
        if olds:
            before = pc.coalesce(*olds).take(rows)
            pieces += _optional([',"_before":', before], before)
        if effect.unchanged:
            pieces.append(f',"_unchanged":{_json(effect.unchanged)}')
        return _objects(pieces, len(rows), "\n")

    def _members(self, result: Result, outputs: list[Output]) -> list[Piece]:
        pieces: list[Piece] = []
        for output in outputs:
            pieces.append(f",{_json(output.name)}:")
            if not output.copies:
                pieces += self._computed(output, result.computed[output.name])
            elif cells := result.image.cells.get(output.copies):
                pieces += _as_sent(cells_at(cells, result.rows))
            else:
                pieces.append("null")
        return pieces

    def _computed(self, output: Output, array: pa.Array) -> list[Piece]:
        type_ = output.type
        is_exact_number = type_.endswith(("int", "integer")) or types.decimal_size(type_)
        if output.name in self.declared or not (is_exact_number or type_ == "json" or types.is_nested(type_)):
            return json_pieces(array, type_)
        text = as_text(array, type_)
        if type_ == "json":
            text = pc.replace_substring_regex(text, r"[\r\n]", " ")
        return [text.fill_null("null")]


def _as_sent(cells: Cells) -> list[Piece]:
    if cells.kind == STRING:
        return json_pieces(cells.values, types.TEXT)
    is_string = cells.kinds == STRING
    text = pc.if_else(is_string, quoted(cells.text), cells.text) if is_string.any() else cells.text
    return [text.fill_null("null") if text.null_count else text]


def _optional(member: list[Piece], present: pa.Array) -> list[Piece]:
    if present.null_count == len(present):
        return []
    return [pc.if_else(mask(present.is_valid()), concatenate(member), "")] if present.null_count else member


def _objects(members: list[Piece], count: int, end: str = "") -> pa.StringArray:
    """Each member begins with a comma, which the first must lose."""
    first, *rest = members or [","]
    if isinstance(first, str):
        objects = concatenate(["{" + first[1:], *rest, "}" + end])
    else:
        objects = pc.replace_substring_regex(
            concatenate([*members, "}" + end]), "^,?", "{", max_replacements=1
        )
    return pa.repeat(objects, count) if isinstance(objects, pa.Scalar) else objects


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
