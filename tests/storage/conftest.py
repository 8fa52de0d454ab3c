import os
import random

import pytest

from wdsload.storage import Store


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch, tmp_path):
    """Keep the developer's own credentials and proxies out of these tests."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_", "REQUESTS_CA_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))


@pytest.fixture(scope="session")
def data():
    return random.Random(0).randbytes(1_000_000)


@pytest.fixture
def url(s3, data):
    """An object in S3 that holds `data`."""
    url = s3.url("shard.tar")
    Store(s3.options).write(url, data)
    return url
