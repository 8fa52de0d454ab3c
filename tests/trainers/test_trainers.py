"""Other projects' trainers in one process. tests/distributed has them on two ranks."""

import importlib.metadata
import re
import runpy
import shutil

import lightning
import pytest
import timm.data
import torch
import transformers
from open_clip.model_traits import ModelFamily, ModelTraits
from open_clip_train.params import parse_args
from torchvision.transforms import v2

import wdsload
from tests.support.counting import COUNT, numbers, steps_alone, write_numbers
from tests.support.images import picture
from tests.support.trainers import SPLITS, Echo, trainer_of, write_captioned
from wdsload.errors import StateError, UsageError
from wdsload.lightning import DataModule
from wdsload.open_clip import get_data
from wdsload.timm import create_dataset, create_loader

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    write_numbers(folder / "numbers")
    write_captioned(folder / "shards")
    return folder


@pytest.fixture(scope="module")
def data(folder):
    return numbers(folder / "numbers")


def trained(data, folder, size=8, step=None, **options):
    """The batches that the model saw, in a run from the start or from the checkpoint at `step`."""
    options = {"num_train_epochs": 2, "save_steps": 1 if step is None else 1000} | options
    trainer = trainer_of(Echo(), folder, train=data, per_device_train_batch_size=size, **options)
    trainer.train(step and str(folder / f"checkpoint-{step}"))
    return trainer.model.seen


def flat(batches):
    return [number for batch in batches for number in batch]


def test_the_trainer_resumes_from_every_step_with_accumulation(data, tmp_path):
    whole = trained(data, tmp_path, gradient_accumulation_steps=4, data_seed=3)
    assert whole == steps_alone(data.shuffle(3).batch(8), 2)
    for step, batches in (1, 4), (2, 6), (3, 10):
        assert trained(data, tmp_path, step=step, gradient_accumulation_steps=4) == whole[batches:]


@pytest.mark.parametrize(("size", "window"), [(3, 1), (3, 4), (20, 1)])
def test_the_trainer_finishes_its_epochs_at_another_batch_size(data, tmp_path, size, window):
    before = flat(trained(data, tmp_path)[:3])
    seen = before + flat(trained(data, tmp_path, size, 3, gradient_accumulation_steps=window))
    assert sorted(seen[:COUNT]) == sorted(seen[COUNT:]) == list(range(COUNT))


@pytest.mark.parametrize("size", [3, 20])
def test_the_trainer_reaches_max_steps_at_another_batch_size(data, tmp_path, size):
    trained(data, tmp_path, 8 if size == 3 else 40, max_steps=3)
    assert len(trained(data, tmp_path, size, 3, max_steps=12)) == 9


def test_a_checkpoint_without_a_place_is_refused_with_a_way_out(data, tmp_path):
    whole = trained(data, tmp_path, max_steps=8)
    (tmp_path / "checkpoint-7" / "wdsload_state.json").unlink()
    with pytest.raises(StateError, match="ignore_data_skip=True"):
        trained(data, tmp_path, step=7, max_steps=8)
    assert trained(data, tmp_path, step=7, max_steps=8, ignore_data_skip=True) == [whole[6]]


def test_the_trainer_takes_a_pipeline_without_a_length(folder, tmp_path):
    for tar in (folder / "numbers").glob("*.tar"):
        shutil.copy(tar, tmp_path)
    data = wdsload.open(f"{tmp_path}/*.tar", index=False).decode(number="cls")
    whole = trained(data, tmp_path, max_steps=9)
    assert len(whole) == 9 and sorted(flat(whole[:6])) == list(range(COUNT))
    for step in 2, 6, 7:
        assert trained(data, tmp_path, step=step, max_steps=9) == whole[step:]


def test_the_trainer_resumes_a_blend(data, tmp_path):
    parts = {"low": data.select(range(10)), "high": data.select(range(10, COUNT))}
    blend = wdsload.blend(parts, {"low": 0.5, "high": 0.5})
    options = {"max_steps": 7, "gradient_accumulation_steps": 2}
    whole = trained(blend, tmp_path, **options)
    assert whole == [batch["number"].tolist() for batch in blend.batch(8).load().steps(14)]
    assert trained(blend, tmp_path, step=4, **options) == whole[8:]


def test_the_trainer_still_takes_other_datasets(tmp_path):
    samples = [{"number": number} for number in range(COUNT)]
    whole = trained(samples, tmp_path, num_train_epochs=1, dataloader_num_workers=0)
    assert sorted(flat(whole)) == list(range(COUNT))


def test_the_trainers_collator_gets_only_what_the_model_takes(data, tmp_path):
    def collate(samples):
        assert all(each.keys() == {"number"} for each in samples)
        return transformers.BatchEncoding({"number": torch.tensor([len(samples)])})

    trainer = trainer_of(Echo(), tmp_path, collate, data.batch(20), num_train_epochs=1)
    trainer.train()
    assert trainer.model.seen == [[20], [20], [3]]


def test_metrics_by_batch_are_told_of_the_last_one(data, tmp_path):
    calls = []

    def note(result, compute_result):
        calls.append((len(result.predictions), compute_result))
        return {}

    trainer = trainer_of(Echo(), tmp_path, per_device_eval_batch_size=20, batch_eval_metrics=True)
    trainer.compute_metrics = note
    trainer.evaluate(data.map(lambda sample: sample | {"label": 0}))
    assert calls == [(20, False), (20, False), (3, True)]


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda data: data.map(lambda sample: {"image": 1}), "Name them as its forward does"),
        (lambda data: data.to_tuple("number"), "Leave out to_tuple"),
        (lambda data: data.batch(2).load(), "Give it the pipeline"),
        (lambda data: data.transform("number", lambda n: [0] * n), "data_collator"),
    ],
)
def test_what_the_trainer_cannot_use_is_named(data, tmp_path, change, advice):
    with pytest.raises(UsageError, match=advice):
        trained(change(data), tmp_path)


@pytest.mark.parametrize("version", ["4.57.6", "5.9.0", "6.0.0.dev0"])
def test_a_version_whose_internals_are_unknown_is_refused(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: version)
    with pytest.raises(UsageError, match=r"is installed. Run: pip install 'transformers>=5"):
        runpy.run_path(wdsload.transformers.__file__)


def test_timm_can_turn_mixup_off(folder):
    mixup = timm.data.FastCollateMixup(mixup_alpha=9.0, label_smoothing=0, num_classes=3)
    dataset = create_dataset("", str(folder / "shards"), "train")
    loader = create_loader(dataset, 16, 4, True, collate_fn=mixup, device=CPU)
    assert len(torch.cat([targets for _, targets in loader]).unique()) > 2
    loader.mixup_enabled = False
    assert torch.cat([targets for _, targets in loader]).unique().tolist() == [0, 1]


@pytest.mark.parametrize("use_prefetcher", [True, False])
@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 1)])
def test_timm_validates_on_the_pixels_of_its_own_loader(folder, use_prefetcher, mode, channels):
    options = {"input_size": (channels, 24, 24), "batch_size": 5, "use_prefetcher": use_prefetcher}
    options |= {"mean": (0.5,) * channels, "std": (0.2,) * channels, "device": CPU}
    samples = wdsload.open(folder / "shards", split="val").decode("pil")

    class Theirs:
        __len__ = samples.__len__

        def __getitem__(self, n):
            return self.transform(samples[n]["jpg"].convert(mode)), samples[n]["cls"]

    dataset = create_dataset("", str(folder / "shards"), input_img_mode=mode)
    theirs = timm.data.create_loader(Theirs(), num_workers=0, **options)
    for ours, wanted in zip(create_loader(dataset, **options), theirs, strict=True):
        torch.testing.assert_close(list(ours), list(wanted), atol=0.03, rtol=0)


@pytest.mark.parametrize("mixes", [False, True])
def test_timm_repeats_augmentation_in_epochs_of_its_own_length(tmp_path, mixes):
    with wdsload.ShardWriter(tmp_path) as writer:
        for n in range(270):
            writer.write({"__key__": str(n), "jpg": picture(24, 24, seed=n % 3), "cls": n})
    dataset = create_dataset("", str(tmp_path), "train")
    mixup = timm.data.FastCollateMixup(prob=0, label_smoothing=0, num_classes=270)
    options = {"collate_fn": mixup if mixes else None, "device": CPU, "num_workers": 0}
    loader = create_loader(dataset, 16, 32, True, num_aug_repeats=3.0, **options)
    theirs = timm.data.distributed_sampler.RepeatAugSampler(range(270), 1, 0)

    def epoch():
        labels = []
        for images, targets in loader:
            labels.append((targets.argmax(1) if mixes else targets).tolist())
            assert labels[-1] == [n for n in labels[-1][::3] for _ in range(3)][:32]
            assert len(images) == 32 and not torch.equal(images[0], images[1])
        return flat(labels)

    first, second = epoch(), epoch()
    assert len(first) == len(second) == len(theirs) == 32 * len(loader)
    assert len(set(first)) == 88 and len({*first, *second}) > 120
    dataset.set_epoch(1)
    assert epoch() == second


def test_timm_takes_named_tars_and_refuses_what_it_cannot_honour(folder):
    dataset = create_dataset("wds/", str(folder / "shards"), "val*.tar|17")
    assert len(dataset) == SPLITS["val"]
    with pytest.raises(UsageError, match="--aug-repeats"):
        create_loader(dataset, 16, 4, True, num_aug_repeats=2.5)
    with pytest.raises(UsageError, match="--dataset torch/cifar10"):
        create_dataset("torch/cifar10", str(folder))


def clip_data(*flags, **options):
    args = parse_args(["--batch-size", "4", "--workers", "0", "--device", "cpu", *flags])
    args.world_size = 1

    def tokenizer(text):
        return torch.tensor([[int(text.split()[-1])]])

    return get_data(
        args, (v2.PILToTensor(),) * 2, ModelTraits(ModelFamily.CLIP), tokenizer=tokenizer, **options
    )


def test_open_clip_mixes_sources_into_epochs_of_the_size_asked_for(folder):
    sources = f"{folder}/shards/train*.tar::{folder}/shards/val*.tar"
    factors = "--train-data-upsampling-factors", "1::0"
    train = clip_data("--train-data", sources, *factors, "--train-num-samples", "12")["train"]
    assert (train.dataloader.num_batches, train.dataloader.num_samples) == (3, 12)
    seen = []
    for epoch in range(2):
        train.set_epoch(epoch)
        seen += flat(batch["text"][:, 0].tolist() for batch in train.dataloader)
    assert len(set(seen)) == len(seen) == 24


@pytest.mark.parametrize("adapter", ["timm", "open_clip"])
def test_the_run_that_a_refusal_names_can_be_given_to_the_adapters(tmp_path, adapter):
    sample = {"jpg": picture(8, 8), "txt": "1", "bin": bytes(36_000)}
    with wdsload.ShardWriter(tmp_path) as writer:
        for n in range(1024):
            writer.write(sample | {"__key__": f"k{n}", "cls": n // 64})
    tars = "{" + ",".join(["train-000000"] * 7) + "}.tar"

    def first_batch(**run):
        if adapter == "timm":
            dataset = create_dataset("", str(tmp_path), tars, **run)
            return next(iter(create_loader(dataset, 8, 2, True, num_workers=0, device=CPU)))
        data = clip_data("--train-data", f"{tmp_path}/{tars}", "--batch-size", "2", **run)
        return tuple(next(iter(data["train"].dataloader)).values())

    with pytest.raises(UsageError, match=f"stored by class.*wdsload.{adapter}") as refusal:
        first_batch()
    assert len(first_batch(run=int(re.search(r"run=(\d+)", str(refusal.value))[1]))[0]) == 2


@pytest.mark.parametrize("limit", [None, 1])
def test_lightning_refuses_at_once_an_idle_rank_that_its_strategy_cannot_have(data, limit):
    class Sharded(lightning.pytorch.strategies.SingleDeviceStrategy):
        distributed_sampler_kwargs = {"rank": 0, "num_replicas": 4}  # noqa: RUF012

    trainer = lightning.Trainer(strategy=Sharded(), logger=False, limit_val_batches=limit)
    trainer.strategy.world_size = 4

    def val_loader(count, **options):
        module = DataModule(val=data.select(range(count)), batch_size=4, workers=0, **options)
        module.trainer = trainer
        return module.val_dataloader()

    for count in range(16, 32):
        *_, last = data.select(range(count)).batch(4).load(workers=0, rank=3, world_size=4)
        if last["__valid__"].any() or limit:
            assert val_loader(count) is not None
            continue
        with pytest.raises(UsageError, match=r"under Sharded.*valid_only=False"):
            val_loader(count)
        assert len(val_loader(count, valid_only=False)) == 2


def test_the_adapters_pass_on_what_is_excluded(data, folder, tmp_path):
    train, val = data.select(range(30)), data.select(range(30, COUNT))
    module = DataModule(train, val, batch_size=4, workers=0, exclude=iter(["n003", "n040"]))
    assert 3 not in flat(batch["number"].tolist() for batch in module.train_dataloader())
    validated = flat(batch["number"].tolist() for batch in module.val_dataloader())
    assert validated == [number for number in range(30, COUNT) if number != 40]

    trainer = trainer_of(Echo(), tmp_path, train=data, num_train_epochs=1)
    trainer.exclude = iter(["n003"])
    trainer.get_train_dataloader()
    trainer.train()
    assert set(flat(trainer.model.seen)) == set(range(COUNT)) - {3}

    shards = str(folder / "shards")
    *gone, kept = wdsload.open(shards).decode(label="cls", text="txt")
    gone = [sample["__key__"] for sample in gone]
    loader = create_loader(
        create_dataset("", shards, "train"), 8, 4, True, device=CPU, exclude=gone
    )
    assert set(flat(labels.tolist() for _, labels in loader)) == {kept["label"]}
    loader = clip_data("--train-data", shards, exclude=gone)["train"].dataloader
    assert {str(batch["text"][0, 0].item()) for batch in loader} == {kept["text"].split()[-1]}


def test_open_clip_is_told_what_cannot_be_honoured(folder):
    with pytest.raises(UsageError, match="--json-text-key"):
        clip_data("--train-data", str(folder / "shards"), "--json-text-key", "caption")
