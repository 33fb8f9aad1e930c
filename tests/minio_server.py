"""A MinIO server on 127.0.0.1, with the bucket `lake`."""

import os
import shutil
import socket
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from pyarrow.fs import S3FileSystem

from tests.toolkit import ROOT, eventually, require

MINIO = shutil.which("minio", path=f"{ROOT / '.venv-minio' / 'bin'}{os.pathsep}{os.environ['PATH']}")
KEY, SECRET = "dummy-key-id", "dummy-secret-key"


class Minio(NamedTuple):
    settings: dict[str, str]
    client: S3FileSystem


@contextmanager
def running_minio(folder, rtdw):
    """Its settings are in the commands' environment too."""
    require(MINIO, "minio")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    rtdw.env = {name: value for name, value in rtdw.env.items() if not name.startswith("AWS_")} | settings
    (folder / "data" / "lake").mkdir(parents=True)
    (log := folder / "log").touch()
    server = rtdw.start(
        f"cd {folder} && MINIO_ROOT_USER={KEY} MINIO_ROOT_PASSWORD={SECRET} MINIO_UPDATE=off"
        f" MINIO_BROWSER=off exec {MINIO} server data --certs-dir certs --address 127.0.0.1:{port} > log 2>&1"
    )
    try:
        eventually(lambda: "API:" in log.read_text())
        with patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"):
            client = S3FileSystem(
                access_key=KEY, secret_key=SECRET, region="us-east-1", endpoint_override=endpoint
            )
            yield Minio(settings, client)
    finally:
        rtdw.stop(server)
