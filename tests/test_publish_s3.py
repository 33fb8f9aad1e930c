"""rtdw-sweep --publish, to a MinIO server on this machine."""

import json

import pytest
from pyarrow.fs import FileSelector

from tests.lake import by_datafusion
from tests.minio_server import KEY, SECRET, running_minio


@pytest.fixture
def minio(rtdw):
    with running_minio(rtdw.folder / "minio", rtdw) as running:
        yield running


def test_tables_on_s3_follow_the_warehouse_and_no_key_is_shown(rtdw, minio):
    s3, client = minio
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
