"""A person's rows in the tables that keep whole lines as text: rejects, and undelivered changes."""

import re

from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import literal, union
from rtdw_cli.stream import types
from rtdw_cli.warehouse.records import REJECTS, StoredColumn, Table
from rtdw_cli.warehouse.sweeping.erasing import Chooser, Erasure

LINE_TABLES = (REJECTS, "dispatch.dead_letters", "dispatch.waiting")
TELLING = "erased_telling"

_SHORTEST_TELLING = 4
_QUOTED = re.compile(r"'((?:[^']|'')*)'")


def find_telling_values(connection: Connection, erasure: Erasure, condition: str) -> None:
    """Fill `TELLING` with the texts, of the rows or of the condition, that no other row of the table has."""
    aliases = [each.alias for each in erasure.table.columns if each.type in (types.TEXT, "uuid")]
    texts = f"unnest([{', '.join(f'{alias}::VARCHAR' for alias in aliases)}]::VARCHAR[]) AS text"
    own = [f"SELECT {texts} FROM {erasure.versions(era)}" for era in erasure.eras]
    if aliases:
        own += [
            f"SELECT {literal(text.replace(2 * chr(39), chr(39)))}" for text in _QUOTED.findall(condition)
        ]
    others = union(f"SELECT {texts} FROM {erasure.others(era)}" for era in erasure.eras)
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE {TELLING} AS
        SELECT DISTINCT text FROM {union(own)} ANTI JOIN {others} USING (text)
        WHERE length(text) >= {_SHORTEST_TELLING} AND regexp_matches(text, '\\pL')
    """)


def has_telling_value(text: str) -> str:
    """The condition that a text has one of them as a whole word, perhaps escaped as in JSON."""
    spellings = f"(SELECT text FROM {TELLING} UNION SELECT (to_json(text)::VARCHAR)[2:-2] FROM {TELLING})"
    word = "'(^|[^\\pL\\pN_])' || regexp_escape(telling.text) || '($|[^\\pL\\pN_])'"
    return (
        f"EXISTS (FROM {spellings} AS telling"
        f" WHERE CASE WHEN contains({text}, telling.text) THEN regexp_matches({text}, {word}) END)"
    )


def lines_of(erasure: Erasure, choose: Chooser) -> Chooser:
    """Lines that meet the condition or have an erased key, and unreadable ones with a telling value."""
    table = erasure.table
    names = ", ".join(map(literal, [table.name, table.label, *table.former_names]))

    def choose_lines(holder: Table, rows: str) -> str:
        alias = {column.name: f"held.{column.alias}" for column in holder.live_columns}
        own = f"""(
            SELECT _ord AS _line_ord, {alias["line"]} AS _line FROM {rows} AS held
            WHERE coalesce({alias["table_name"]} IN ({names}), true) AND {alias["line"]} IS NOT NULL
        )"""
        chosen = []
        for path in ("", "/_before"):
            fields = "".join(f", {_field(column, path)} AS {column.alias}" for column in table.columns)
            any_field = " OR ".join(f"{column.alias} IS NOT NULL" for column in table.columns) or "false"
            read = f"(SELECT _line_ord, _line, {table.last_seq} AS _seq{fields} FROM {own})"
            chosen.append(f"SELECT _line_ord FROM {choose(table, f'(FROM {read} WHERE {any_field})')}")
            chosen += [
                f"SELECT _line_ord FROM {read} SEMI JOIN {erasure.keys(era)} USING ({era.keys})"
                for era in erasure.eras
                if not era.is_bag
            ]
            if not path:
                keyless = " OR ".join(f"{each.alias} IS NULL" for each in table.key_columns) or "true"
                unknown = f"(FROM {read} WHERE {keyless} OR NOT json_valid(_line))"
                chosen.append(f"SELECT _line_ord FROM {unknown} WHERE {has_telling_value('_line')}")
        return f"(FROM {rows} WHERE _ord IN {union(chosen)})"

    return choose_lines


def _field(column: StoredColumn, path: str) -> str:
    """A column's value in a line, as far as it can be made out: the line may be cut short, or an envelope."""
    pointer = f"{path}/{column.name.replace('~', '~0').replace('/', '~1')}"
    text = f"CASE WHEN json_valid(_line) THEN json_extract_string(_line, {literal(pointer)}) END"
    if not path:
        member = rf"""'"' || regexp_escape({literal(column.name)}) || '"\s*:\s*(?:"([^"]*)|([^\s,}}]+))'"""
        found = f"regexp_extract(_line, {member}, 1) || regexp_extract(_line, {member}, 2)"
        text = f"coalesce({text}, nullif(nullif({found}, ''), 'null'))"
    return f"TRY_CAST({text} AS {types.stored_as(column.type)})"
