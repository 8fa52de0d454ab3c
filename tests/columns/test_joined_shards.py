"""A pipeline joined to another gives fields from the shards of both."""

import numpy as np
import pytest

import wdsload
from tests.support.datasets import flip_a_bit, keys, write, write_pictures
from tests.support.promises import check_promises


def write_latents(folder, numbers):
    samples = (
        {"__key__": f"s{n:04d}", "latent.npy": np.full(4, n), "txt": f"new {n}", "json": {"n": n}}
        for n in numbers
    )
    return write(folder, samples, max_count=5)


@pytest.fixture
def folders(tmp_path):
    order = np.random.default_rng(0).permutation(23).tolist()
    return write_pictures(tmp_path / "images"), write_latents(tmp_path / "latents", order)


@pytest.mark.parametrize("remote", ["", "images", "latents", "images latents"])
def test_the_promises_hold_for_fields_of_both(folders, request, remote):
    def opened(folder):
        if folder.name not in remote:
            return wdsload.open(folder)
        s3 = request.getfixturevalue("s3")
        return wdsload.open(s3.upload(folder), storage_options=s3.options)

    images, latents = map(opened, folders)
    data = images.join(latents).shuffle().decode(latent="latent.npy", label="cls", text="txt")
    check_promises(lambda size: data.batch(global_size=size), keys(23))
    (batch,) = data.batch(23)
    assert batch["latent"][:, 0].tolist() == batch["label"].tolist()
    assert batch["text"] == [f"new {int(key[1:])}" for key in batch["__key__"]]


def test_buckets_follow_the_images_though_no_image_is_read(folders):
    data = wdsload.open(folders[0]).join(wdsload.open(folders[1])).decode(latent="latent.npy")
    for shard in folders[0].glob("*.tar"):
        shard.unlink()
    batches = list(data.bucket(lambda metadata: (metadata.width, metadata.height), 8))
    assert [batch["__bucket__"] for batch in batches] == [(48, 32), (32, 48), (40, 40)]
    assert batches[1]["latent"][:, 0].tolist() == list(range(1, 23, 3))


def test_a_sample_with_no_partner_lacks_the_fields(folders, tmp_path, warned):
    partial = wdsload.open(write_latents(tmp_path / "some", [2, 1]))
    data = wdsload.open(folders[0]).join(partial)
    assert "21 of 23 samples have no match" in warned()[0]
    assert data.fields == ("cls", "jpg", "json", "latent.npy", "png", "txt")
    assert set(data[3]) == {"__key__", "cls", "jpg"} and data[2]["txt"] == b"new 2"
    with pytest.raises(wdsload.DataError, match=r"'s0000'.*no field 'latent.npy'"):
        data.decode(latent="latent.npy")[0]
    assert data.table("json.n")[0].to_pylist()[:4] == [None, 1, 2, None]
    assert len(data.where("'latent.npy' IN fields AND txt LIKE 'new%'")) == 2
    assert len(data.filter(lambda metadata: "latent.npy" in metadata.fields)) == 2


def test_several_joins_and_a_mix_read_each_field_from_its_own_shard(folders, tmp_path):
    images, latents = map(wdsload.open, folders)
    third = write(tmp_path / "third", ({"__key__": key, "txt": key} for key in keys(23)))
    parts = [images, images.join(latents), images.join(latents).join(wdsload.open(third))]
    (batch,) = wdsload.mix([part.select([1]) for part in parts]).decode().batch(3)
    assert batch["txt"] == ["a b ", "new 1", "s0001"]
    assert batch["json"] == [None, {"n": 1}, {"n": 1}] and batch["cls"].tolist() == [1, 1, 1]


def test_damage_names_the_joined_shard_and_can_be_skipped(folders):
    shard = flip_a_bit(folders[1], "s0007", "txt")
    latents = wdsload.open(folders[1])
    with pytest.raises(wdsload.DataError, match=rf"'s0007'.*latents/{shard}, field 'txt'"):
        list(wdsload.open(folders[0]).join(latents))
    data = wdsload.open(folders[0], on_error="skip").join(latents).attach("index")
    (batch,) = data.decode(latent="latent.npy", text="txt").batch(23)
    assert batch["__valid__"].tolist() == [number != 7 for number in range(23)]
    assert batch["latent"][:, 0].tolist() == batch["index"].tolist()


def test_stages_on_either_side_are_refused(folders):
    images, latents = map(wdsload.open, folders)
    with pytest.raises(wdsload.UsageError, match="before decode"):
        images.decode().join(latents)
    with pytest.raises(wdsload.UsageError, match="decode afterwards"):
        images.join(latents.decode())


def test_a_blend_keeps_each_source_s_joins_and_attached_values(folders):
    images, latents = map(wdsload.open, folders)
    sources = {"new": images.join(latents), "old": images}
    blended = wdsload.blend(sources, {"new": 1, "old": 1}).decode(text="txt").attach("cls")
    with blended.batch(8).load(workers=1) as loader:
        for batch in loader.steps(8):
            for source, n, text in zip(
                batch["__source__"], batch["cls"].tolist(), batch["text"], strict=True
            ):
                assert text == (f"new {n}" if source == "new" else "a b " * (n % 5))


def test_the_error_for_a_missing_partner_names_the_condition_that_helps(folders, tmp_path):
    data = wdsload.open(folders[0]).join(wdsload.open(write_latents(tmp_path / "few", [1, 2])))
    data = data.decode(latent="latent.npy")
    with pytest.raises(wdsload.DataError, match="no partner") as caught:
        data[0]
    condition = str(caught.value).split('where("')[1].split('")')[0]
    assert [sample["latent"][0] for sample in data.where(condition)] == [1, 2]


@pytest.mark.parametrize("are_images_remote", [False, True])
def test_stats_count_the_traffic_of_joined_shards(folders, s3, are_images_remote):
    images, latents = (wdsload.open(s3.upload(f), storage_options=s3.options) for f in folders)
    images = images if are_images_remote else wdsload.open(folders[0])
    with images.join(latents).decode(latent=("latent.npy", bytes)).batch(23).load() as loader:
        (batch,) = loader
        assert loader.stats()["requests"] >= 5
        assert loader.stats()["bytes"] > sum(map(len, batch["latent"]))
