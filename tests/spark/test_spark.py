"""--engine, against the embedded engine."""

import re
import shlex
import shutil
import socket
from functools import partial

import pytest

from rtdw_cli.serving.spark.engine import Engine
from rtdw_cli.serving.spark.values import Untranslatable
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.query import run_query
from tests.spark import cases
from tests.toolkit import ROOT

IN_CHICAGO = """
    select instant, hour(instant), instant::date, date_trunc('day', instant::timestamp),
        date_trunc('hour', naive), instant + interval 90 minute,
        instant > '2022-11-06 01:00', naive + interval 1 day from t order by id
"""


def test_queries_and_marts_equal_the_embedded_engines(rtdw, spark):
    """One test, so that there is one server however the tests are shared out."""
    cases.publish(rtdw)
    for sql, tz in ((";".join(cases.statements("equal")), "UTC"), (IN_CHICAGO, "America/Chicago")):
        embedded = rtdw.run("query", sql, "--tz", tz).stdout
        assert (
            rtdw.run("query", sql, "--tz", tz, "--engine", spark).stdout.splitlines() == embedded.splitlines()
        )

    shutil.rmtree(rtdw.warehouse)
    rtdw.shell(f"cp {ROOT}/sample_data/shop.* . && python shop.py open shop.db")
    rtdw.shell(
        'rtdw-capture "sqlite://$PWD/shop.db" --install-triggers | rtdw-load && rtdw-sweep --publish lake'
    )
    script = (ROOT / "sample_data" / "demo.sh").read_text()
    demo = re.findall(r'"rtdw-mart add (\w+ \'.*?\')', script)
    marts = dict(map(shlex.split, demo))
    assert len(marts) >= 2
    marts["share"] = "select city, sales / sum(sales) over () as share from mart.by_city"
    marts["by_past_city"] = (
        "select c.city, sum(total) as sales from mart.ordered join mart.customer c using (customer_key)"
        " group by 1"
    )
    definitions = "".join(f"-- name: {name}\n{sql};\n" for name, sql in marts.items())
    models = re.findall(r"'(rtdw-mart (?:dimension|facts|states) .*?)'", script)
    rtdw.shell(" && ".join([*models, "rtdw-sweep --publish lake"]))
    shutil.copytree(rtdw.warehouse, rtdw.folder / "embedded")
    rtdw.run("mart", "add", "-q", "-", "-w", "embedded", stdin=definitions)
    rtdw.load([{"_table": "unswept", "n": 1}])
    rtdw.run("mart", "add", "-q", "-", "--engine", spark, stdin=definitions)
    names = [*marts, *(line.split()[2] for line in models)]
    rtdw.run("mart", "run", names[-1], "--rebuild", "--engine", spark)
    contents = "".join(f"describe mart.{name}; from mart.{name} order by all;" for name in names)
    assert rtdw.query(contents) == rtdw.query(contents, "-w", "embedded")

    for file in (rtdw.folder / "lake" / "orders").glob("*.parquet"):
        file.unlink()
    failed = rtdw.run("mart", "run", "by_city", "--rebuild", "--engine", spark, status=1)
    assert "Spark must be able to read" in failed.stderr


def test_what_would_differ_is_refused_before_spark_is_asked(rtdw):
    cases.publish(rtdw)
    refused = [(sql, "UTC") for sql in cases.statements("refused")]
    refused += [(f"select {each} from t", "Europe/Oslo") for each in ("naive::timestamptz", "instant > day")]
    with Warehouse.open(rtdw.warehouse) as warehouse:
        prepare = partial(Engine(warehouse.catalog, "sc://unused", None).prepare, tell=print, explain=False)
        for sql, tz in refused:
            with pytest.raises(Untranslatable):
                run_query(warehouse, sql, print, tz=tz, prepare=prepare)
    rtdw.load([{"id": 6}], "--table=t")
    rtdw.run("sweep")
    stale = rtdw.run("mart", "add", "m", "select id from t", "--engine", "sc://unused", status=1)
    assert "rtdw-sweep --publish" in stale.stderr


def test_pandas_is_left_alone_and_a_missing_server_is_explained(with_client):
    rtdw = with_client
    imports = rtdw.shell(
        "export PYTHONVERBOSE=1; rtdw-load --table t && rtdw-sweep --publish lake", '{"n":1}\n'
    )
    assert "import 'pyarrow'" in imports.stderr and "import 'pandas" not in imports.stderr
    rtdw.load([{"n": 2}], "--table=t")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        engine = f"sc://127.0.0.1:{closed.getsockname()[1]}/;user_id=dummy-secret"
        said = rtdw.run("query", "from t", "--engine", engine, status=75).stderr
    assert "no Spark Connect server" in said and "before the latest changes to t" in said
    assert "dummy-secret" not in said
