"""Every writer is killed, and finds the disk full, before each write, rename and delete."""

import contextlib
import errno
import itertools
import json
import os
import re
import signal

import pytest

import wdsload
from tests.support.s3 import BUCKET
from tests.support.shards import members_of, numbered, read_all, tar_bytes, write_packed
from wdsload.dataset.index import index_dataset
from wdsload.errors import DataError, NotFoundError, OutageError, StorageError
from wdsload.pack.items import Item
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.storage import Store, local, urls
from wdsload.storage import s3 as s3_files
from wdsload.storage.http.connections import Connections


class Place:
    def __init__(self, root, options):
        self.root, self.options, self.store = str(root), options, Store(options)
        self.folder = f"{root}/data"

    def names(self):
        return set(map(urls.basename, self.store.list(self.folder)))

    def read(self, pattern=""):
        try:
            return read_all(self.folder + pattern, Store(self.options))
        except (DataError, NotFoundError) as error:
            assert re.search(
                "is unfinished|holds no tar|No shard matches|data does not", str(error)
            )
            return None

    def write(self, samples, **options):
        return write_packed(self.folder, samples, storage_options=self.options, **options)


class Scenario:
    """`write(turn)` leads from what turn - 1 left to something else, which `seen` tells apart."""

    def __init__(self, place):
        self.place = place
        self.shards = 1 if place.options else 2  # requests take time
        self.write(0)

    def prepare(self, turn):
        """Returns what the place shows before that turn."""
        return self.expected(turn - 1)

    def expected(self, turn):
        return numbered(self.shards, 2 * turn)

    def seen(self):
        samples = self.place.read()
        assert self.place.read("/*.tar") == samples
        return samples

    def is_tidy(self):
        names = self.place.names()
        tars = {name for name in names if name.endswith(".tar")}
        return len(tars) == self.shards and names == {
            "shardindex.json",
            *tars,
            *(f"{n}.wdsidx" for n in tars),
        }


class Rewrite(Scenario):
    def write(self, turn):
        self.place.write(self.expected(turn), max_count=1, overwrite=True)


class FirstWrite(Rewrite):
    def prepare(self, turn):
        self.place.folder = f"{self.place.root}/{turn}/data"


class Ranks(Scenario):
    runs = itertools.count()

    def write(self, turn):
        job = f"{os.getpid()} {next(self.runs)}"
        for rank, sample in enumerate(self.expected(turn)):
            with pytest.MonkeyPatch.context() as patch:  # as if each were a process
                patch.setattr("wdsload.write.joint._process_token", lambda _: job)
                self.place.write([sample], rank=rank, world_size=2, job=job, overwrite=True)


class Pack(Scenario):
    def write(self, turn):
        items = [Item(key, fields, "here") for key, fields in numbered(self.shards, 2 * turn)]
        options = PackOptions(
            overwrite=True, workers=0, max_count=1, storage_options=self.place.options
        )
        files = {"tokenizer.json": b"%d" % turn}
        pack({"train": items}, self.place.folder, options, metadata={}, files=files)

    def expected(self, turn):
        return numbered(self.shards, 2 * turn), b"%d" % turn

    def seen(self):
        data = wdsload.open(self.place.folder, storage_options=self.place.options)
        return sorted(super().seen()), data.read_file("tokenizer.json")

    def is_tidy(self):
        return len(self.place.names()) == 2 + 2 * self.shards


class Index(Scenario):
    """Each turn groups the same tar in the other way."""

    def write(self, turn):
        if not turn:
            tar = tar_bytes(members_of([("a", {"b.cls": b"1"})]))
            self.place.store.write(f"{self.place.folder}/part.tar", tar)
        group = ("first_dot", "last_dot")[turn % 2]
        index_dataset(self.place.folder, store=Store(self.place.options), group=group)

    def expected(self, turn):
        return [(("a", {"b.cls": b"1"}), ("a.b", {"cls": b"1"}))[turn % 2]]

    def seen(self):
        return self.place.read()

    def is_tidy(self):
        return len(self.place.names()) == 3


class Save(Scenario):
    def __init__(self, place):
        write_packed(f"{place.root}/source", numbered(99), storage_options=place.options)
        self.source = wdsload.open(f"{place.root}/source", storage_options=place.options)
        self.saves = set()
        super().__init__(place)

    def write(self, turn):
        self.saves.add(turn)
        self.source.select([turn]).save(self.place.folder)

    def expected(self, turn):
        return f"s{turn:05d}"

    def seen(self):
        return wdsload.open(self.place.folder, storage_options=self.place.options)[0]["__key__"]

    def is_tidy(self):
        return len(self.place.names()) == 1 + len(self.saves)  # earlier bitmaps stay for readers


@contextlib.contextmanager
def before_each_change(act):
    """Calls `act(is_delete)`, on disk and on S3."""

    def guarded(original, is_delete):
        return lambda *arguments: (act(is_delete), original(*arguments))[1]

    def send(files, method, *rest, original=Connections.request):
        if method not in ("GET", "HEAD"):
            try:
                act(method == "DELETE")
            except OSError:
                raise StorageError("The bucket's quota is used up.") from None
        return original(files, method, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local._FileWriter, "write", guarded_write(act))
        patch.setattr(os, "replace", guarded(os.replace, False))
        patch.setattr(os, "unlink", guarded(os.unlink, True))
        patch.setattr(Connections, "request", send)
        yield


def guarded_write(act, original=local._FileWriter.write):
    def write(file, data):
        with local._explained(file._url, writing=True):
            act(False)
        return original(file, data)

    return write


def killed_at(point, write):
    """Whether the point was reached, and whether the write returned, if it lived to."""
    if not (pid := os.fork()):
        changes = itertools.count(1)
        try:
            with before_each_change(
                lambda _: next(changes) == point and os.kill(os.getpid(), signal.SIGKILL)
            ):
                write()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0, None if code else True


def full_at(point, write):
    """That change fails, and after it all but deletes."""
    changes = []

    def act(is_delete):
        changes.append(is_delete)
        if len(changes) == point or (len(changes) > point and not is_delete):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        with before_each_change(act):
            write()
    except StorageError:
        assert len(changes) >= point
        return True, False
    return len(changes) >= point, True


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("interrupt", [killed_at, full_at])
@pytest.mark.parametrize(
    ("storage", "kind"),
    [
        *itertools.product(["disk", "s3"], [FirstWrite, Rewrite, Pack, Index, Save]),
        ("disk", Ranks),
    ],
)
def test_all_or_nothing_is_published_and_a_rerun_leaves_nothing_else(
    request, tmp_path, storage, kind, interrupt
):
    place = Place(tmp_path, None)
    if storage == "s3":
        s3 = request.getfixturevalue("s3")
        place = Place(s3.url(), s3.options)
    scenario, outcomes = kind(place), []
    for turn in itertools.count(1):
        old, new = scenario.prepare(turn), scenario.expected(turn)
        was_reached, has_returned = interrupt(turn, lambda turn=turn: scenario.write(turn))
        seen = scenario.seen()
        assert seen in (old, new), turn
        assert has_returned in (None, seen == new), turn
        outcomes.append(seen == new)
        if not was_reached:
            break
        scenario.write(turn)
        assert scenario.is_tidy(), (turn, place.names())
    assert scenario.seen() == new
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 2 < outcomes.count(True)


def test_a_rerun_frees_the_upload_of_a_killed_writer_but_no_other_programs(s3, monkeypatch):
    place = Place(s3.url(), s3.options)
    prefix = place.folder.removeprefix(f"s3://{BUCKET}/")

    def die_in_a_shard():
        monkeypatch.setattr(s3_files, "PART_SIZE", 2**19)
        with wdsload.ShardWriter(place.folder, storage_options=s3.options) as writer:
            writer.write({"__key__": "a", "bin": bytes(2**20)})
            os.kill(os.getpid(), signal.SIGKILL)

    with contextlib.closing(s3.client()) as client:

        def uploads():
            found = client.list_multipart_uploads(Bucket=BUCKET, Prefix=prefix).get("Uploads", [])
            return {urls.basename(upload["Key"]) for upload in found}

        client.create_multipart_upload(Bucket=BUCKET, Key=f"{prefix}/backup.zip")
        killed_at(0, die_in_a_shard)
        assert uploads() == {"backup.zip", "train-000000.tar"}
        place.write(numbered(1))
        assert uploads() == {"backup.zip"}


@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_manifest_whose_answer_is_lost_is_published_or_said_to_be_in_doubt(
    tmp_path, monkeypatch, has_arrived
):
    place, write, late = Place(tmp_path, None), Store.write, []
    place.write(numbered(2))

    def failing(store, url, data):
        if not url.endswith("shardindex.json"):
            return write(store, url, data)
        late.append((store, url, data))
        if has_arrived:
            write(store, url, data)
        raise OutageError("The server does not answer.")

    monkeypatch.setattr(Store, "write", failing)
    with contextlib.nullcontext() if has_arrived else pytest.raises(OutageError, match="unknown"):
        place.write(numbered(2, 2), append=True)
    write(*late[0])
    assert place.read() == numbered(4)


def test_what_a_writer_with_a_journal_of_version_1_left_is_hidden_and_cleared(tmp_path):
    place, folder = Place(tmp_path, None), tmp_path / "data"
    samples = place.write(numbered(2))
    receipt = {"world_size": 1, "first": 1, "base": "", "attempt": 0, "process": "", "version": 1}
    left = {
        "wdsload.unfinished": b"",
        ".wdsload-train-0.json": json.dumps(receipt).encode(),
        ".wdsload-train-0.lock": b"{}",
        f".wdsload-{'0' * 32}.partial": b"half",
        "train-000001.tar": tar_bytes(members_of(numbered(1, 50))),
        "train-000002.tar": tar_bytes(members_of(numbered(1, 51))),
    }
    left |= {f"{name}.wdsidx": b"index" for name in left if name.endswith(".tar")}
    for name, data in left.items():
        (folder / name).write_bytes(data)
    assert place.read() == place.read("/*.tar") == samples
    samples += place.write(numbered(1, 2), append=True)
    assert (place.read("/*.tar"), len(place.names())) == (samples, 5)


def test_a_pack_with_a_journal_of_version_1_continues(tmp_path, monkeypatch):
    splits = {"train": [Item(key, fields, "here") for key, fields in numbered(2)]}
    options = PackOptions(workers=0, max_count=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("wdsload.pack.destination.Destination.publish", lambda *_: 1 / 0)
        pack(splits, tmp_path, options, metadata={})
    names = [path.name for path in tmp_path.glob("train-*")]
    (tmp_path / "wdsload.unfinished").write_text(json.dumps({"version": 1, "pack": names}))
    before = {name: (tmp_path / name).stat().st_mtime_ns for name in names}
    pack(splits, tmp_path, options, metadata={})
    assert before == {name: (tmp_path / name).stat().st_mtime_ns for name in names}
    assert sorted(read_all(tmp_path)) == numbered(2) and len(os.listdir(tmp_path)) == 5
