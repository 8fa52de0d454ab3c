"""The manual's vision-language job: its labels, and its loss beside that of single samples."""

import contextlib

import pytest
import torch
import transformers

import wdsload
from tests.support import tiny_qwen
from tests.support.images import picture
from tests.support.trainers import language_model, trainer_of
from tests.test_docs import ROOT, examples_of, write_photos
from wdsload.transformers import Trainer, chat_inputs, chat_length


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The page's names, up to where it makes the trainer."""
    folder, names = tmp_path_factory.mktemp("vision-language"), {}
    write_photos(folder / "photos")
    tiny_qwen.write_model(folder / tiny_qwen.NAME)
    code = "\n".join(each.code for each in examples_of(ROOT / "docs/jobs/vision-language.md"))
    with contextlib.chdir(folder):
        exec(code.partition("\non_cpu = ")[0], names)
        names["model"] = transformers.AutoModelForImageTextToText.from_pretrained(tiny_qwen.NAME)
    return names | {"folder": folder}


def test_only_the_assistant_s_turns_have_labels(job):
    texts = "<image>\nHi", "A cat.", "And <image> or <image>?", "Two birds."
    turns = [{"from": ["human", "gpt"][at % 2], "value": text} for at, text in enumerate(texts)]
    messages, processor = [*job["messages"]({"conversations": turns})], job["processor"]
    images = [picture(60, 30), picture(200, 300), picture(28, 28)]
    inputs = chat_inputs(processor, messages, images)
    own = processor(text=processor.apply_chat_template(messages), images=images)
    assert inputs["input_ids"].tolist() == own["input_ids"][0]
    assert len(inputs["labels"]) == chat_length(processor, messages, [each.size for each in images])
    taught = processor.decode(inputs["labels"][inputs["labels"] >= 0])
    assert taught == "A cat.<|im_end|>\nTwo birds.<|im_end|>\n"
    with pytest.raises(wdsload.UsageError, match="No turn has the role"):
        chat_inputs(processor, messages[:1], images[:1])
    with pytest.raises(wdsload.UsageError, match=r"marks 3 images .* but has 1"):
        chat_length(processor, messages, [(28, 28)])


def test_the_packed_loss_is_that_of_the_conversations_one_by_one(job, tmp_path):
    model, alone, counts = job["model"].eval(), {}, set()
    for name in job["WEIGHTS"]:
        source = wdsload.open(job["folder"] / "chats" / name).decode(row="json", images="*.jpg")
        alone |= {sample["__key__"]: sample for sample in source}
    trainer = trainer_of(model, tmp_path, train=job["data"], max_steps=1)
    inputs = next(iter(trainer.get_train_dataloader()))
    expected, taught = [], []
    for key in (key for row in job["data"][0]["__keys__"] for key in row):
        sample = alone[key]
        own = chat_inputs(job["processor"], job["messages"](sample["row"]), sample["images"])
        own = {name: value[None] if value.ndim == 1 else value for name, value in own.items()}
        expected.append(model(**own).loss)
        taught.append((own["labels"] >= 0).sum())
        counts.add(len(sample["images"]))
    loss = sum(map(torch.mul, expected, taught)) / sum(taught)
    assert counts == {0, 1, 2} and len(expected) > 8
    assert torch.isclose(model(**inputs).loss, loss, rtol=1e-4)
    flat = inputs["position_ids"][:1].expand(4, -1, -1)
    for wrong in {"position_ids": flat}, {"attention_mask": torch.ones_like(flat[0])}:
        assert not torch.isclose(model(**inputs | wrong).loss, loss, rtol=1e-3)


def test_a_language_model_keeps_documents_apart_whatever_the_trainer_s_collator(job, tmp_path):
    model, tokenizer = language_model()[0].eval(), job["processor"].tokenizer
    texts = wdsload.open(job["folder"] / "chats/texts").select(range(12)).attach("key")
    texts = texts.map(lambda s: {n: [*s["key"].encode()] for n in ("input_ids", "labels")})
    merge = wdsload.transforms.concatenate("input_ids", "labels")
    packs = texts.define(n="len(key)").pack_sequences("n", 32, merge)
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, use_cache=True)
    found = Trainer(model, arguments, processing_class=tokenizer).evaluate(packs)["eval_loss"]
    rows = [torch.tensor([sample["labels"]]) for sample in texts]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    assert found == pytest.approx(total / sum(row.numel() - 1 for row in rows), rel=1e-5)


@pytest.mark.parametrize("source", ["pictures", "texts"])
def test_images_may_be_processed_before_or_by_chat_inputs(job, tmp_path, source):
    processor, messages = job["processor"], job["messages"]
    data = wdsload.open(job["folder"] / "chats" / source).select(range(6))
    data = data.define(n=lambda m: chat_length(processor, messages(m.json), m.sizes))
    data, losses = data.decode(row="json", images="*.jpg"), []
    for each in data, data.transform("images", wdsload.compile(processor.image_processor)):
        chats = each.map(lambda s: s | chat_inputs(processor, messages(s["row"]), s["images"]))
        trainer = trainer_of(job["model"], tmp_path, dataloader_num_workers=0)
        losses.append(trainer.evaluate(chats.pack_sequences("n", 200, job["merge"]))["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
