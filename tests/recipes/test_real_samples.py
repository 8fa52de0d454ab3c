import shutil

import pytest
import torch

from scripts import models
from scripts.benchmarks import sources as benchmark
from tests.support.raw_sources import counts, pack, pair_real_prompts
from tests.support.recipe_checks import batches
from wdsload import recipes

SAMPLES = [
    ("captcha", "captcha", ["--alphabet", "auto"], {"train": 207, "val": 22}),
    ("emnist", "emnist/mnist", [], {"train": 816, "val": 204}),
    ("formulas", "formulas/im2latex", [], {"train": 80, "val": 10, "test": 10}),
    ("formulas", "formulas/numbered", [], {"train": 90, "val": 5, "test": 5}),
    ("kohya", "kohya/musubi_images.toml", [], {"train": 5}),
    ("kohya", "kohya/musubi_chunk.toml", [], {"train": 8}),
    ("kohya", "kohya/musubi_full.toml", [], {"train": 8}),
    ("kohya", "kohya/sd_scripts_subsets.toml", [], {"train": 5}),
    ("prompts", "prompts", [], {"train": 16, "val": 4}),
]


def first_batches(source, url, **options):
    data = getattr(recipes, source)(url, **options)
    with (data if source == "kohya" else data.batch(4)).load(workers=0) as loader:
        return data, [batch for _, batch in zip(range(2), loader, strict=False)]


@pytest.mark.parametrize(
    ("source", "path", "flags", "expected"), SAMPLES, ids=[s[1] for s in SAMPLES]
)
def test_a_sample_packs_loads_and_trains(shared_data, tmp_path, s3, source, path, flags, expected):
    src = shared_data / path
    if source == "prompts":
        src = pair_real_prompts(shared_data, tmp_path / "paired.csv", 20)
    out = pack(source, src, tmp_path / "out", *flags)
    assert counts(out) == expected
    data, from_disk = first_batches(source, out)
    model = models.build(source, data)
    url = s3.upload(out)
    shutil.rmtree(out)
    from_s3 = first_batches(source, url, storage_options=s3.options)[1]

    for local, remote in zip(from_disk, from_s3, strict=True):
        assert local.keys() == remote.keys()
        for name, value in local.items():
            assert (
                torch.equal(value, remote[name])
                if torch.is_tensor(value)
                else value == remote[name]
            )
        model.zero_grad()
        losses = model(remote)
        losses.sum().backward()
        assert losses.shape == remote["__valid__"].shape
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_classifier_learns_the_digits(shared_data, tmp_path):
    out = pack("emnist", shared_data / "emnist" / "mnist", tmp_path / "out")
    torch.manual_seed(0)
    model = models.build("emnist", recipes.emnist(out))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for batch in batches(recipes.emnist(out).repeat(2).batch(32)):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
    [val] = batches(recipes.emnist(out, "val").batch(1000))
    assert (model.predict(val) == val["label"]).float().mean() > 0.7


@pytest.mark.parametrize("name", [name for name in benchmark.WORKLOADS if "uniform" not in name])
def test_the_benchmarks_plain_loader_makes_the_same_samples(shared_data, tmp_path, name):
    workload = benchmark.WORKLOADS[name](shared_data, tmp_path, train=False)

    def by_text(loader):
        rows = {}
        for batch in loader:
            for row, text in enumerate(batch["text"]):
                pixels = batch["video" if "video" in batch else "image"][row]
                tokens = batch["tokens"][row, : batch["lengths"][row]] if "tokens" in batch else []
                rows.setdefault(text, []).append((pixels, list(tokens)))
        return {
            text: (len(same), sum(p for p, _ in same) / len(same), same[0][1])
            for text, same in rows.items()
        }

    ours, plain = by_text(batches(workload.ours)), by_text(workload.plain())
    assert ours.keys() == plain.keys()
    for text, (count, pixels, tokens) in ours.items():
        assert (count, tokens) == plain[text][::2]
        error = pixels - plain[text][1]
        if name.startswith("kohya"):  # a box filter and area averaging agree only over a patch
            error = torch.nn.functional.avg_pool2d(error, 16)
        assert error.abs().mean() < 1 / 127.5, text
