"""Fixtures that put moto's S3 server, on loopback, behind the connection `s3`."""

import json
import uuid
from dataclasses import dataclass

import pytest

from tests.selection import skip_if_local


@dataclass
class Bucket:
    """A new bucket, as another program sees it through boto3."""

    client: object
    name: str

    def url(self, key=""):
        return f"s3://s3@{self.name}/{key}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def contents(self):
        listed = self.client.list_objects_v2(Bucket=self.name).get("Contents", ())
        return {it["Key"]: self.client.get_object(Bucket=self.name, Key=it["Key"])["Body"].read() for it in listed}

    def buckets(self):
        return [bucket["Name"] for bucket in self.client.list_buckets()["Buckets"]]


@pytest.fixture(scope="session")
def s3_url(request):
    skip_if_local(request)
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_url, monkeypatch):
    import boto3

    extra = {"endpoint_url": s3_url, "region_name": "us-east-1"}
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_url)
    monkeypatch.setenv(
        "AIRFLOW_CONN_S3", json.dumps({"conn_type": "aws", "login": "a", "password": "b", "extra": extra})
    )
    client = boto3.client("s3", aws_access_key_id="a", aws_secret_access_key="b", **extra)
    client.create_bucket(Bucket=(name := f"bucket-{uuid.uuid4().hex}"))
    return Bucket(client, name)
