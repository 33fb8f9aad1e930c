"""rtdw-load --replace behind a command that does not finish."""

import os
import re

import pytest

ROWS = [{"id": 1}, {"id": 2}]
LOAD = "rtdw-load --table t --replace"
# More than a pipe holds, so that the writer still runs when the loader has started.
MANY = """seq -f '{"id":%.0f}' 200000"""


@pytest.mark.parametrize(
    ("line", "reason"),
    [(f"false | {LOAD}", "nothing came"), (f"printf 'id\\n1\\n12' | {LOAD} --format csv", "no line end")],
)
def test_an_empty_or_unended_pipe_replaces_nothing(rtdw, line, reason):
    rtdw.load(ROWS, "--table", "t")
    assert reason in rtdw.shell(line, status=65).stderr
    assert rtdw.query("from t order by id") == ROWS


@pytest.mark.skipif(
    [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] < [6, 15],
    reason="only Linux 6.15 and later keep the exit status of another's child",
)
def test_a_writer_that_fails_between_two_rows_replaces_nothing(rtdw):
    rtdw.load(ROWS, "--table", "t")
    for line, reason in {
        f"({MANY}; exit 3) | cat | {LOAD}": "exited with status 3",
        f"{LOAD} <({MANY}; kill -9 $BASHPID)": "killed by signal 9",
    }.items():
        assert reason in rtdw.shell(line, status=65).stderr
    assert rtdw.query("from t order by id") == ROWS
    rtdw.shell(f"""set +o pipefail; yes '{{"id":1}}' | head -200000 | {LOAD}""")
    assert rtdw.value("select count(*) from t") == 200000
