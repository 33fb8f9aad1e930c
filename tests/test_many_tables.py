"""Small tables are pooled. Each must come out just as it does when it is read by itself."""

import csv
import random
import uuid

import pytest

from tests.test_limits import load_generated, peak_megabytes
from tests.toolkit import eventually, parse, thorough

KEYS = {
    "plain": {"id": "bigint"},
    "twin": {"id": "bigint"},
    "uuids": {"id": "uuid"},
    "pairs": {"shop": "varchar", "id": "integer"},
    "bag": {},
    "other_bag": {},
}
VALUES = {
    "double": [0.0, -0.0, 1.5, "NaN", None],
    "varchar": ["", "a", "é,\n", None],
    "decimal(6,2)": ["1.10", "-0.05", None],
    "timestamptz": ["2027-01-02T09:00:00Z", "infinity"],
    "json": ['{"a":1}', None],
    "blob": ["AAE=", None],
    "time": ["24:00:00", "09:00:00.5"],
}


class Source:
    """Few keys and values, so that rows repeat, come back and stay the same. Times run backwards too."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.kinds = {table: self.dice.sample(list(VALUES), 3) for table in KEYS}
        self.rows = {table: [] for table in KEYS}

    def columns(self, table):
        return {f"v{place}": type_ for place, type_ in enumerate(self.kinds[table])}

    def lines(self, count):
        for table, key in KEYS.items():
            yield {"_op": "schema", "_table": table, "key": list(key), "columns": key | self.columns(table)}
        for _ in range(count):
            table = self.dice.choice(list(KEYS))
            yield {"_table": table, "_ts": f"2027-01-02T09:00:{self.dice.randrange(60):02}Z"} | self.change(
                table
            )

    def change(self, table):
        dice, rows, number = self.dice, self.rows[table], self.dice.randrange(12)
        ids = {"bigint": number, "integer": number % 4, "uuid": str(uuid.UUID(int=number << 124))}
        row = {name: ids.get(type_, "abé"[number % 3]) for name, type_ in KEYS[table].items()}
        row |= {name: dice.choice(VALUES[type_][:3]) for name, type_ in self.columns(table).items()}
        row["v0"] = dice.choice(VALUES[self.kinds[table][0]])
        op = dice.choices(["insert", "update", "delete", "truncate"], [20, 6, 5, 1])[0] if rows else "insert"
        if op == "truncate":
            rows.clear()
            return {"_op": op}
        old = None if op == "insert" else rows.pop(dice.randrange(len(rows)))
        if op == "delete":
            return {"_op": op} | old
        rows.append(row)
        return {"_op": op} | row | ({"_before": old} if old else {})


def fill(rtdw, seed):
    """Swept and unswept changes, and a column that older files lack."""
    source = Source(seed)
    rtdw.load(list(source.lines(200)))
    rtdw.run("sweep")
    source.kinds["twin"].append("double")
    rtdw.load(list(source.lines(200)))
    return source


@pytest.mark.parametrize("seed", [0, *thorough(1, 2, 3)])
def test_the_log_is_the_same_pooled_or_not(rtdw, seed):
    fill(rtdw, seed)
    for options in (["--from", "start"], ["--from", "2"]):
        # A condition needs each table's values, so with one nothing is pooled.
        pooled, alone = (
            rtdw.run("tail", "--rows-only", *options, *more).stdout for more in ([], ["--where", "true"])
        )
        assert pooled == alone
        assert {(row["_table"], row["_op"]) for row in parse(pooled)} >= {(table, "delete") for table in KEYS}


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mode", ["changes", "net", "full"])
def test_staged_files_are_the_same_pooled_or_not(rtdw, mode, seed):
    source = fill(rtdw, seed)

    def stage():
        rtdw.run("stage", "all", "--mode", mode, "--empty")
        for table in KEYS:
            rtdw.run("stage", table, table, "--mode", mode, "--empty")

    stage()
    rtdw.load([line for line in source.lines(100) if line["_table"] != "twin"])
    stage()
    rtdw.run("stage", "all", "--reissue", "1")
    for table in KEYS:
        for name in (f"{table}.000001.csv", f"{table}.000002.csv"):
            assert (rtdw.folder / "all" / name).read_bytes() == (rtdw.folder / table / name).read_bytes()


@pytest.mark.thorough
def test_a_follower_goes_on_when_a_commit_has_only_a_table_that_its_condition_does_not_fit(rtdw):
    rtdw.load([{"_table": "a", "n": 1}, {"_table": "b", "other": 1}])
    rtdw.start("rtdw-tail -f --from start --where 'n > 0' > log")
    log = rtdw.folder / "log"
    eventually(lambda: log.exists() and '"_pos":"1"' in log.read_text())
    rtdw.load([{"_table": "b", "other": 2}])
    eventually(lambda: '"_pos":"2"' in log.read_text())
    rtdw.load([{"_table": "a", "n": 2}])
    eventually(lambda: '"_pos":"3"' in log.read_text())
    assert [line["n"] for line in parse(log.read_text()) if "_tx" in line] == [1, 2]


def test_numbers_that_arrow_cannot_unpack_are_read_all_the_same(rtdw):
    """A sweep stores differences, and these need 33 bits."""
    numbers = [-(2**31), 2**31 - 1, -(2**31) + 1, 7]
    rtdw.load([{"_op": "schema", "_table": table, "columns": {"n": "integer"}} for table in "ab"])
    rtdw.load([{"_table": table, "n": n} for table in "ab" for n in numbers])
    rtdw.run("sweep")
    assert [row["n"] for row in parse(rtdw.run("tail", "--rows-only").stdout)] == numbers * 2
    rtdw.run("stage", "out", "--mode", "full")
    assert (rtdw.folder / "out/a.000001.csv").read_text().split() == ["n", *map(str, sorted(numbers))]


@pytest.mark.thorough
def test_a_damaged_file_among_small_tables_is_named(rtdw):
    rtdw.load([{"_table": table, "n": 1} for table in "ab"])
    rtdw.run("sweep")
    path = min((rtdw.folder / "warehouse/static").iterdir())
    path.write_bytes(path.read_bytes()[:-20])
    for command in (["tail"], ["stage", "out"]):
        assert path.name in rtdw.run(*command, status=1).stderr


@pytest.mark.thorough
def test_long_text_that_repeats_does_not_pass_for_a_small_table(rtdw):
    for table in "ab":
        load_generated(rtdw, "select range as id, repeat('x', 20000) as terms from range(20000)", table)
    rtdw.run("sweep")
    rtdw.load([{"_table": table, "id": -1} for table in "ab"])
    for start in ("start", "3"):
        assert peak_megabytes(rtdw, f"rtdw-tail --from {start} > /dev/null") < 600


@pytest.mark.thorough
@pytest.mark.parametrize("sweeps", [False, True])
def test_the_net_changes_of_many_columns_are_right_and_fit_in_memory(rtdw, sweeps):
    def load(ids, salt):
        columns = ", ".join(f"(hash(range, {n}) + {salt}) % 1000 as c{n}" for n in range(300))
        load_generated(rtdw, f"select range as id, {columns} from range({ids})", "t", "--key id")

    load("40000", 0)
    load("59999, 19999, -1", 1)
    load("20000, 21000", 0)  # back as they were
    rtdw.load([{"_table": "t", "_op": "delete", "id": id_} for id_ in (5, 59_999, 30_000)])
    if sweeps:
        rtdw.run("sweep")
    assert peak_megabytes(rtdw, "rtdw-stage out --mode net --from 2") < 600
    with (rtdw.folder / "out/t.000001.csv").open() as file:
        found = [(row["_op"], int(row["id"]), int(row["c299"])) for row in csv.DictReader(file)]
    then, now = (dict(rtdw.rows("select id, c299::int from t", "--as-of", seq)) for seq in "14")
    kept = [id_ for id_ in range(59_998, 20_999, -1) if id_ != 30_000]
    assert found == [
        *(("update" if id_ in then else "insert", id_, now[id_]) for id_ in kept),
        *(("delete", id_, then[id_]) for id_ in (5, 30_000)),
    ]
