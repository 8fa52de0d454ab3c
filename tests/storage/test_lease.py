"""The lease, on storage that is awkward for it."""

import pytest

import wdsload
from tests.support.scripted import scripted_server
from tests.support.shards import members_of, numbered, tar_bytes
from wdsload.storage import Store
from wdsload.write.lease import Lease


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", ["x?sig=x", "run[1]"])
def test_an_index_dir_may_look_like_a_pattern(tmp_path, name):
    (shard := tmp_path / "a.tar").write_bytes(tar_bytes(members_of(numbered(3))))
    assert len(wdsload.open(shard, index_dir=f"memory://{tmp_path.name}/{name}")) == 3


def test_a_name_like_a_pattern_is_written_and_removed_alone(tmp_path):
    store, folder = Store(), f"memory://{tmp_path.name}"
    for name in "a1", "a[1]", "a*":
        store.write(f"{folder}/{name}", name.encode())
    assert store.read(f"{folder}/a[1]") == b"a[1]"
    for name in "a[1]", "a*":
        store.remove(f"{folder}/{name}")
    assert list(store.list(folder, recursive=True)) == [f"{folder}/a1"]


def test_a_lease_needs_no_right_to_delete():
    def answer(request):
        if request.command == "PUT":
            files[request.path] = request.body
        elif request.command == "DELETE":
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        elif request.path not in files:
            return 404, {}, b""
        return 200, {}, files[request.path] if request.command == "GET" else b""

    files = {}
    with scripted_server(answer) as server:
        store = Store({"endpoint_url": server.endpoint, "key": "a", "secret": "b"})
        first, second = (Lease(store, "s3://bucket/lock") for _ in range(2))
        assert first.try_acquire() and not second.try_acquire()
        first.release()
        assert second.try_acquire()
        second.release()
