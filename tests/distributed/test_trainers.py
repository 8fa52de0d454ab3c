"""Other projects' trainers on two ranks: killed, resumed, and scored on the real samples."""

import csv
import json

import pytest
import timm
import torch

import wdsload
from tests.support.counting import write_numbers
from tests.support.ranks import results, run_job
from tests.support.trainers import (
    SPLITS,
    TIMM_SCRIPTS,
    captions,
    language_model,
    trainer_of,
    write_captioned,
    write_clip_config,
)

needs_scripts = pytest.mark.skipif(
    not (TIMM_SCRIPTS / "train.py").exists(),
    reason="set TIMM_SCRIPTS to a checkout of timm, whose package lacks train.py",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    write_numbers(folder / "numbers")
    write_captioned(folder / "shards")
    write_clip_config(folder / "clip")
    run_job("trainers", folder)
    return folder


@pytest.mark.parametrize(
    ("name", "total", "saved"),
    [
        ("transformers", 8, 2),
        ("timm", 6, 3),
        ("open_clip", 6, 3),
        pytest.param("train_py", 6, 3, marks=needs_scripts),
    ],
)
def test_a_killed_run_resumes_with_the_same_weights_at_every_step(folder, name, total, saved):
    runs = [results(folder, f"{name}_{kind}") for kind in ("whole", "killed", "resumed")]
    for whole, killed, resumed in zip(*runs, strict=True):
        assert whole["steps"] == runs[0][0]["steps"] and len(set(whole["steps"])) == total
        assert saved < len(killed["steps"]) < total
        assert killed["steps"][:saved] + resumed["steps"] == whole["steps"]


def test_the_trainer_scores_each_sample_once(folder):
    ranks = results(folder, "transformers_whole")
    assert [each["result"]["eval_samples"] for each in ranks] == [SPLITS["val"]] * 2


@pytest.mark.parametrize("count", [1, 8, 9, 17])
def test_predictions_and_their_loss_leave_out_padding(folder, count):
    for rank in results(folder, "evaluations"):
        predictions, loss = rank["result"][str(count)]
        assert predictions == list(range(count))
        assert loss == pytest.approx((count - 1) / 2)


def test_labels_in_lists_are_gathered_from_unequal_batches(folder):
    assert [each["result"]["lists"] for each in results(folder, "evaluations")] == [
        [*range(11)]
    ] * 2


def test_a_loss_over_tokens_is_that_of_one_rank(folder):
    model, collator = language_model()
    trainer = trainer_of(model, folder / "alone", collator, per_device_eval_batch_size=8)
    alone = trainer.evaluate(captions(wdsload.open(folder / "shards", split="val")))["eval_loss"]
    found = [each["result"]["tokens"] for each in results(folder, "evaluations")]
    assert found == [pytest.approx(alone, rel=1e-5)] * 2


def scores_without_a_loader(folder, weights):
    model = timm.create_model("test_vit", num_classes=3).eval()
    model.load_state_dict(weights)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    samples = list(wdsload.open(folder / "shards", split="val").decode("pil"))
    labels = torch.tensor([each["cls"] for each in samples])
    with torch.no_grad():
        scores = model(torch.stack([transform(each["jpg"]) for each in samples]))
    loss = torch.nn.functional.cross_entropy(scores, labels).item()
    return {"loss": loss, "top1": 100 * (scores.argmax(1) == labels).double().mean().item()}


def test_timm_scores_each_sample_once(folder):
    wanted = scores_without_a_loader(folder, torch.load(folder / "timm-a.pt")["model"])
    found = [each["result"] for each in results(folder, "timm_whole")]
    assert found == [pytest.approx(wanted, rel=1e-5)] * 2


@needs_scripts
def test_timms_own_scripts_score_each_sample_once(folder):
    saved = torch.load(folder / "train_py-a" / "last.pth.tar", weights_only=False)
    wanted = scores_without_a_loader(folder, saved["state_dict"])
    with (folder / "train_py-a" / "summary.csv").open() as file:
        *_, last = csv.DictReader(file)
    assert {name: float(last[f"eval_{name}"]) for name in wanted} == pytest.approx(wanted, rel=1e-5)
    scores = json.loads((folder / "scores.json").read_text())
    assert scores["top1"] == pytest.approx(wanted["top1"], abs=1e-3)


def test_open_clip_scores_each_sample_once(folder):
    lines = (folder / "logs" / "open_clip-a" / "checkpoints" / "results.jsonl").read_text()
    assert [json.loads(line)["num_samples"] for line in lines.splitlines()] == [SPLITS["val"]] * 2
