"""rtdw-sweep --publish, to a MinIO server on this machine."""

import json
import os
import shutil
import socket

import pytest
from pyarrow.fs import FileSelector, S3FileSystem

from tests.lake import by_datafusion
from tests.toolkit import ROOT, eventually, require

MINIO = shutil.which("minio", path=f"{ROOT / '.venv-minio' / 'bin'}{os.pathsep}{os.environ['PATH']}")
KEY, SECRET = "dummy-key-id", "dummy-secret-key"


@pytest.fixture
def s3(rtdw, monkeypatch):
    """The settings of a server with the bucket `lake`. They are in the commands' environment too."""
    require(MINIO, "minio")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    rtdw.env = {name: value for name, value in rtdw.env.items() if not name.startswith("AWS_")} | settings
    (rtdw.folder / "minio" / "lake").mkdir(parents=True)
    rtdw.start(
        f"MINIO_ROOT_USER={KEY} MINIO_ROOT_PASSWORD={SECRET} MINIO_UPDATE=off MINIO_BROWSER=off"
        f" exec {MINIO} server minio --certs-dir certs --address 127.0.0.1:{port} > minio.log 2>&1"
    )
    eventually(lambda: "API:" in rtdw.shell("cat minio.log", status=None).stdout)
    return settings


def test_tables_on_s3_follow_the_warehouse_and_no_key_is_shown(rtdw, s3):
    client = S3FileSystem(
        access_key=KEY, secret_key=SECRET, region="us-east-1", endpoint_override=s3["AWS_ENDPOINT_URL"]
    )
    for lines in ([{"id": 1, "n": 1}, {"id": 2, "n": 2}], [{"id": 1, "n": 3, "more": "x"}]):
        rtdw.load(lines, "--table=é t", "--key=id")
        rtdw.run("sweep", "--publish", "s3://lake/shop/", "--keep-replaced", "0")
    with client.open_input_stream("lake/shop/_rtdw.json") as file:
        listed = json.loads(file.read())
    present, history = (
        by_datafusion(f"s3://lake/shop/{each['path']}", each["version"], options=s3)
        for each in map(listed["tables"]["é t"].get, ("present", "history"))
    )
    assert listed["seq"] == 2
    assert sorted(tuple(each.values()) for each in present) == [(1, 3, "x"), (2, 2, None)]
    assert sorted((each["n"], each["_end_seq"]) for each in history) == [(1, 2), (2, None), (3, None)]
    stored = client.get_file_info(FileSelector("lake/shop", recursive=True))
    assert len([each for each in stored if each.extension == "parquet"]) == 2

    said = rtdw.run("sweep", "--publish", f"s3://{KEY}:{SECRET}@lake/shop", status=2).stderr
    said += rtdw.run("sweep", "--publish", "s3://no-bucket/shop", status=1).stderr
    said += rtdw.shell("AWS_SECRET_ACCESS_KEY=dummy-wrong rtdw-sweep --publish s3://lake/x", status=1).stderr
    said += rtdw.run("status").stdout
    assert "dummy" not in said and '"s3://lake/shop"' in said and '"s3://no-bucket' not in said
    assert not any(b"dummy" in path.read_bytes() for path in rtdw.warehouse.glob("catalog*"))
