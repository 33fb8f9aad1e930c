"""Spark's client brings pandas, so it has an environment of its own: `make spark` builds it."""

import os
import shutil
import socket
from pathlib import Path

import pytest

from tests.toolkit import ROOT, eventually, require

ENVIRONMENT = Path(os.environ.get("RTDW_SPARK", ROOT / ".venv-spark"))
# Tiny queries, so start-up and compiling are all the cost.
SETTINGS = {
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.ansi.enabled": "false",  # a server's own settings must not matter
    "spark.sql.session.timeZone": "Asia/Tokyo",
}


@pytest.fixture
def with_client(rtdw):
    """The commands, from the environment that has the extra."""
    require((ENVIRONMENT / ".installed").exists(), "Spark (make spark)")
    rtdw.env["PATH"] = f"{ENVIRONMENT / 'bin'}{os.pathsep}{rtdw.env['PATH']}"
    return rtdw


@pytest.fixture
def spark(with_client):
    """The address of a Spark Connect server."""
    require(shutil.which("java"), "Java")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = SETTINGS | {"spark.connect.grpc.binding.port": port, "spark.local.dir": "spark"}
    server = with_client.start(
        "SPARK_LOCAL_IP=127.0.0.1 exec spark-submit --master 'local[1]'"
        " --driver-java-options '-XX:TieredStopAtLevel=1 -XX:+UseSerialGC'"
        + "".join(f" --conf {name}={value}" for name, value in settings.items())
        + " --class org.apache.spark.sql.connect.service.SparkConnectServer > spark.log 2>&1"
    )

    def is_listening():
        assert server.poll() is None, (with_client.folder / "spark.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(is_listening, 120)
    return f"sc://127.0.0.1:{port}"
