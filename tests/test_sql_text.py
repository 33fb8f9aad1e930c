"""What all commands make of users' SQL before they run it: where it is cut, and which calls may vary."""

import re

import duckdb
import pytest

from rtdw_cli.errors import UsageError, without_secrets
from rtdw_cli.flow.transform.rules import parse_rules
from rtdw_cli.incremental.watch.queries import split_queries
from rtdw_cli.sql.blocks import read_blocks
from rtdw_cli.sql.volatility import CHANCES, CLOCKS, may_vary

FILE = """/* Not for now:
-- name: old
select 0 from t; /* nor this; */
*/
-- name: a
select 'é;
-- name: text' as x, -- name: of the customer
    $$;$$ as y from t; --Name : b
-- A remark.
select 2 as x from t
-- name: c
select 3 as x from t;
"""


def _rules(file):
    return {rule.output: rule.sql for rule in parse_rules(duckdb.connect(), [("f", file.read_text())])}


@pytest.mark.parametrize(
    "read",
    [
        _rules,
        lambda file: split_queries(file.read_text(), "f"),
        lambda file: {block.name: block.sql for block in read_blocks(file, "mart", ())},
    ],
    ids=["transform", "watch", "definitions"],
)
def test_every_command_finds_the_same_names_in_a_file(read, tmp_path):
    (file := tmp_path / "f").write_text(FILE)
    with duckdb.connect() as connection:
        connection.execute("create table t as select 1")
        found = {name: connection.execute(sql).fetchall() for name, sql in read(file).items()}
    assert found == {"a": [("é;\n-- name: text", ";")], "b": [(2,)], "c": [(3,)]}
    mistakes = {
        "-- name: a\n-- name: b\nfrom t": "f:1: a has no SQL",
        "\n-- name:": "f:2: this line names nothing",
        "-- name: a\nfrom t /* why\nwhere x": "f:2: this comment never ends",
        "-- name: a\nfrom t;\n/* in/*.csv */\n-- name: b\nfrom u /* so */": "f:3: this comment never ends",
    }
    for text, words in mistakes.items():
        file.write_text(text)
        with pytest.raises(UsageError, match=words):
            read(file)


def test_the_lists_of_varying_functions_keep_up_with_duckdb():
    listed = duckdb.sql(
        "select function_name, stability, macro_definition from duckdb_functions()"
    ).fetchall()
    assert {name for name, stability, _ in listed if stability == "VOLATILE"} <= CHANCES | {"error"}
    macros = {name for name, _, body in listed if (CLOCKS | CHANCES) & set(re.findall(r"\w+", body or ""))}
    assert "ago" in macros and all(map(may_vary, macros))


def test_no_part_of_a_secret_is_left():
    said = without_secrets("key abc, token abcdef, at s3://me:pw@host/x", ["abc", "", "abcdef"])
    assert said == "key ***, token ***, at s3://***@host/x"
