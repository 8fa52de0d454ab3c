"""A real S3 server, SeaweedFS, on free loopback ports."""

import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

BUCKET = "my-bucket"
KEY, SECRET = "test-access-key", "test-secret-3f9a1c"
INSTALL = "micromamba create -y -p .tools/s3 -c conda-forge seaweedfs"


def find_weed():
    bundled = Path(__file__).resolve().parents[2] / ".tools" / "s3" / "bin" / "weed"
    return str(bundled) if bundled.exists() else shutil.which("weed")


def free_ports(count):
    """Ports below the ephemeral range, where no outgoing connection can take them meanwhile."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 30_000), 500):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("no free ports")


class S3Server:
    """Use with `with`. Anyone may read under `public/`; all else needs the keys.

    `options` are storage options and `env` the AWS variables, each enough alone.
    `http_endpoint` serves the same objects over plain HTTP with no keys: see `http_url`.
    With `waits=False` it warms up in the background; call `wait` before using it.
    """

    def __init__(self, waits=True):
        self._waits = waits

    def __enter__(self):
        weed = find_weed()
        if weed is None:
            raise RuntimeError(f"SeaweedFS is not installed. Run: {INSTALL}")
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="weed-")))
            log = stack.enter_context(open(folder / "log", "wb"))
            self._log = folder / "log"
            command = [weed, f"-logdir={folder}", "server", *self._configure(folder)]
            # A new server takes 2.5 s to add each volume, and by default adds seven at once.
            env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            stack.callback(self._remove_sockets)
            stack.callback(self.process.wait)
            stack.callback(self.process.kill)  # after SIGTERM it lingers for 30 s
            if self._waits:
                self.wait()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def url(self, name="data"):
        """A fresh, empty prefix. All share one bucket, since a second is slow to create."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}/{name}"

    def http_url(self, url, endpoint=None):
        return f"{endpoint or self.http_endpoint}/buckets/{url.removeprefix('s3://')}"

    def client(self):
        """A botocore client, to set up and check objects without the code under test."""
        import botocore.config
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(
                retries={"total_max_attempts": 1},
                proxies={},
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def upload(self, folder, url=None):
        """Copy a local folder to `url`, by default a fresh prefix, and return that URL."""
        url = url or self.url()
        prefix = url.removeprefix(f"s3://{BUCKET}/")
        with contextlib.closing(self.client()) as client:
            for path in sorted(Path(folder).rglob("*")):
                if path.is_file():
                    key = f"{prefix}/{path.relative_to(folder)}"
                    client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())
        return url

    def _configure(self, folder):
        roles = ("master", "volume", "filer", "s3")
        names = [f"{role}.port{kind}" for role in roles for kind in ("", ".grpc")]
        self._ports = ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self.http_endpoint = f"http://127.0.0.1:{ports['filer.port']}"
        self.options = {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        identities = [
            {
                "name": "tests",
                "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
                "actions": ["Admin", "Read", "Write", "List"],
            },
            {"name": "anonymous", "actions": [f"Read:{BUCKET}/public/*"]},
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        return [
            *(f"-{name}={port}" for name, port in ports.items()),
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-s3",
            f"-s3.config={folder / 's3.json'}",
            "-s3.port.iceberg=0",
            f"-s3.localSocket={folder / 's3.sock'}",
            f"-filer.localSocket={folder / 'filer.sock'}",
            "-master.telemetry=false",
            "-master.peers=none",
            "-master.volumeSizeLimitMB=30000",
            "-volume.max=100",
            "-volume.minFreeSpace=0",
        ]

    def _remove_sockets(self):
        for name, port in self._ports.items():
            role = name.partition(".")[0]
            Path(f"/tmp/seaweedfs-{role}-grpc-{port}.sock").unlink(missing_ok=True)

    def wait(self):
        """Until the bucket is there and takes writes without delay."""
        from botocore.exceptions import BotoCoreError, ClientError

        give_up = time.monotonic() + 120
        with contextlib.closing(self.client()) as client:
            while self.process.poll() is None and time.monotonic() < give_up:
                with contextlib.suppress(BotoCoreError, ClientError):
                    with contextlib.suppress(ClientError):
                        client.create_bucket(Bucket=BUCKET)
                    for _ in range(2):  # the second write waits out a warm-up of about 15 s
                        client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))
                    client.delete_object(Bucket=BUCKET, Key="ready")
                    return
                time.sleep(0.2)
        raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text()[-3000:]}")
