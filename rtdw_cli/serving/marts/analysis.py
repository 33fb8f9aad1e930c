"""What a mart's SQL reads, worked out once, when it is added."""

import re
from collections.abc import Collection
from pathlib import Path

from sqlglot import exp

from rtdw_cli.incremental.core.analysis import is_volatile
from rtdw_cli.incremental.core.plan import Unmaintainable
from rtdw_cli.incremental.core.syntax import Node, function_name, parse
from rtdw_cli.serving.marts.definition import PREFIX, Reading
from rtdw_cli.sql.volatility import SELF_CONTAINED
from rtdw_cli.warehouse.views import PARTS

_BY_TEXT = ("query", "query_table")  # these take their tables' names as strings


def analyze(sql: str, labels: Collection[str]) -> Reading:
    """`labels` has every table and mart, in lower case. Any doubt makes the mart volatile."""
    try:
        tree = parse(sql)
    except Unmaintainable:
        return _guess(sql, labels)
    own = {each.alias.lower() for each in tree.find_all(exp.CTE)}
    tables, reads_outside = set(), False
    is_unsteady = any(is_volatile(node) or isinstance(node, exp.TableSample) for node in tree.walk())
    for table in tree.find_all(exp.Table):
        if function := function_name(table.this):
            if function in _BY_TEXT:
                return _guess(sql, labels)
            reads_outside |= function not in SELF_CONTAINED
            continue
        schema, name = table.text("db").lower(), table.name.lower()
        label = name if schema in ("", "main", "memory", *PARTS) else f"{schema}.{name}"
        is_unsteady |= schema in ("realtime", "static")  # a sweep changes these
        if label in labels or label == "rejects" or label.startswith((PREFIX, "agg.")):
            tables.add(label)
        elif label not in own:
            reads_outside = True
    is_unsteady |= any(map(_follows_the_clock, tables))
    is_copy = len(tables) == 1 and not is_unsteady and _is_plain_copy(tree)
    return Reading(
        tuple(sorted(tables)),
        is_unsteady or reads_outside,
        str(Path.cwd()) if reads_outside else None,
        tuple(each.alias.lower() for each in tree.expressions if each.alias) if is_copy else None,
    )


def _guess(sql: str, labels: Collection[str]) -> Reading:
    text = sql.lower().replace('"', "")
    named = {label for label in labels if re.search(rf"(?<!\w){re.escape(label)}(?!\w)", text)}
    return Reading(tuple(sorted({*named, *re.findall(r"\bagg\.\w+", text)})), True, str(Path.cwd()))


def _follows_the_clock(label: str) -> bool:
    """An aggregate's level has `is_open`."""
    return bool(re.fullmatch(r"agg\..*_\d+[a-z]+(_to_date)?", label))


def _is_plain_copy(tree: Node) -> bool:
    """Whether each row of the result is some columns of one row of a table."""
    clauses = {name for name, value in tree.args.items() if value}
    if not isinstance(tree, exp.Select) or not {"from_"} <= clauses <= {"expressions", "from_", "where"}:
        return False
    table = tree.args["from_"].this
    return (
        isinstance(table, exp.Table)
        and not {name for name, value in table.args.items() if value} - {"this", "alias"}
        and not table.alias_column_names
        and len(list(tree.find_all(exp.Query))) == 1
        and all(isinstance(each.unalias(), exp.Star | exp.Column) for each in tree.expressions)
        and not any(star.args.get("replace") or star.args.get("rename") for star in tree.find_all(exp.Star))
    )
