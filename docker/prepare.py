#!/usr/bin/env python
"""Wait for the S3 server, make the bucket, and pack drawn shapes into it unless they are there."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError

from wdsload.cli import main as wdsload_command
from wdsload.cli.demo import draw_shapes
from wdsload.errors import NotFoundError
from wdsload.format.manifest import MANIFEST_NAME
from wdsload.storage import Store


def make_bucket(endpoint: str, bucket: str, patience: float) -> None:
    client = botocore.session.Session().create_client("s3", endpoint_url=endpoint)
    give_up = time.monotonic() + patience
    while True:
        try:
            if bucket not in [each["Name"] for each in client.list_buckets()["Buckets"]]:
                client.create_bucket(Bucket=bucket)
            return
        except (BotoCoreError, ClientError) as error:
            if time.monotonic() >= give_up:
                sys.exit(f"The S3 server was not ready within {patience:g} s: {error}")
            time.sleep(1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="s3://bucket/folder")
    parser.add_argument("--patience", type=float, default=120, metavar="SECONDS")
    args = parser.parse_args()
    if not args.url.startswith("s3://") or not os.environ.get("AWS_ENDPOINT_URL"):
        parser.error("this needs an s3:// URL, and the server's address in $AWS_ENDPOINT_URL")
    make_bucket(os.environ["AWS_ENDPOINT_URL"], args.url.split("/")[2], args.patience)
    with contextlib.suppress(NotFoundError):
        Store().stat(f"{args.url.rstrip('/')}/{MANIFEST_NAME}")
        print(f"{args.url} is already packed.")
        return 0
    with tempfile.TemporaryDirectory() as images:
        draw_shapes(Path(images))
        return wdsload_command(["pack", "folder", images, args.url])


if __name__ == "__main__":
    sys.exit(main())
