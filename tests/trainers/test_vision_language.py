"""The manual's vision-language job: its labels, and its loss beside that of single samples."""

import contextlib

import pytest
import torch
import transformers
from transformers.modeling_flash_attention_utils import _is_packed_sequence

import wdsload
from tests.support import tiny_qwen
from tests.support.images import encode, picture
from tests.support.trainers import language_model, trainer_of
from tests.test_docs import ROOT, examples_of, write_photos
from wdsload.transformers import Trainer, chat_inputs, chat_length

MERGE = wdsload.transforms.concatenate("input_ids", "labels")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The page's names, up to where it makes the trainer."""
    folder, names = tmp_path_factory.mktemp("vision-language"), {}
    write_photos(folder / "photos")
    tiny_qwen.write_model(folder / tiny_qwen.NAME)
    code = "\n".join(each.code for each in examples_of(ROOT / "docs/jobs/vision-language.md"))
    with contextlib.chdir(folder):
        exec(code.partition("\narguments = ")[0], names)
    return names | {"folder": folder, "data": names["data"].batch(4)}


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
    with pytest.raises(wdsload.UsageError, match=r"marks 3 images .* but has 2"):
        chat_inputs(processor, messages, processor.image_processor(images[:2]))
    with pytest.raises(wdsload.UsageError, match='needs a "role"'):
        chat_length(processor, turns)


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
    packs = texts.define(n="len(key)").pack_sequences("n", 32, MERGE)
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
        losses.append(trainer.evaluate(chats.pack_sequences("n", 200, MERGE))["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def chats(job, data, keep=lambda sample: sample):
    processor, messages = job["processor"], job["messages"]
    data = data.define(n=lambda m: chat_length(processor, messages(m.json), m.sizes))
    data = data.decode(row="json", images="*.jpg")
    data = data.transform("images", wdsload.compile(processor.image_processor))
    return data.map(lambda s: keep(s) | chat_inputs(processor, messages(s["row"]), s["images"]))


def test_flash_attention_gets_packs_as_one_row_since_it_finds_documents_in_no_other(
    job, tmp_path, monkeypatch
):
    data = chats(job, wdsload.open(job["folder"] / "chats/pictures").select(range(9)))
    packs, seen = data.pack_sequences("n", 128, MERGE).batch(3), []
    trainer = trainer_of(job["model"], tmp_path, dataloader_num_workers=0)
    expected = trainer.predict(packs)

    def attend(module, query, *more, position_ids=None, **options):
        seen.append(bool(_is_packed_sequence(position_ids, len(query))))
        places = torch.arange(query.shape[2])
        documents = (position_ids[0] == 0).cumsum(0)
        mask = (documents[:, None] == documents) & (places[:, None] >= places)
        return functions["sdpa"](module, query, *more[:2], mask[None, None], **options)

    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setitem(functions._local_mapping, "flash_attention_2", attend)
    config = job["model"].config.text_config
    monkeypatch.setattr(config, "_attn_implementation_internal", "flash_attention_2")
    found = trainer.predict(packs)
    assert seen and all(seen) and (found.label_ids == expected.label_ids).all()
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)


def test_packs_without_their_pixels_or_labels_are_refused(job, tmp_path):
    data = wdsload.open(job["folder"] / "chats/pictures").select(range(6))
    trainer, join = trainer_of(job["model"], tmp_path), wdsload.transforms.concatenate
    with pytest.raises(wdsload.UsageError, match="not their pixels"):
        trainer.evaluate(chats(job, data, lambda sample: {}).pack_sequences("n", 200, MERGE))
    with pytest.raises(wdsload.UsageError, match="labels are not joined"):
        trainer.evaluate(chats(job, data).pack_sequences("n", 200, join("input_ids")))
    with pytest.raises(wdsload.UsageError, match="Leave it out of concatenate"):
        chats(job, data).pack_sequences("n", 200, join("input_ids", "images"))[0]


def test_unreadable_and_thin_images_are_bad_samples(job, tmp_path):
    turns = [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": "A cat."}]
    images = [encode(picture(30, 30))] * 60 + [b"<html>", encode(picture(900, 2))]
    with wdsload.ShardWriter(tmp_path) as writer:
        for n, image in enumerate(images):
            writer.write({"__key__": str(n), "json": {"conversations": turns}, "0.jpg": image})
    with pytest.raises(wdsload.DataError, match=r"sample '6[01]'"):
        list(chats(job, wdsload.open(tmp_path)).pack_sequences("n", 500, MERGE))
    packs = chats(job, wdsload.open(tmp_path, on_error="skip")).pack_sequences("n", 500, MERGE)
    keys = [key for pack in packs if pack["__valid__"] for key in pack["__keys__"]]
    assert sorted(map(int, keys)) == [*range(60)]
