"""Compiled Hugging Face image processors, beside the real ones."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from torchvision.transforms import v2

import wdsload
from tests.support.promises import check_promises
from wdsload import native

pytestmark = pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
needs_kernel = pytest.mark.skipif(not native.available(), reason="Pillow orders its own passes")
BACKENDS = "", "Pil"
SMALL = {
    "Qwen2VL": {"min_pixels": 28 * 28, "max_pixels": 6 * 28 * 28},
    "Siglip2": {"max_num_patches": 12},
    "Siglip": {"size": {"height": 24, "width": 20}},
    "ViT": {"size": 24},
    "Bit": {"size": {"shortest_edge": 30}, "crop_size": 27},
    "CLIP": {"size": {"shortest_edge": 30}, "crop_size": 27},
}


def picture(width, height, seed=0, mode="RGB"):
    coarse = np.random.default_rng(seed).integers(
        0, 256, (height // 3 + 1, width // 3 + 1, 4), "u1"
    )
    bands = [Image.fromarray(band).resize((width, height), 2) for band in coarse.transpose(2, 0, 1)]
    return (
        Image.merge("RGBA", bands)
        if mode == "RGBA"
        else Image.merge("RGB", bands[:3]).convert(mode)
    )


ROWS = [[(90, 61), (33, 70)], [], [(64, 64)], [(20, 150), (5, 4), (120, 100)], [], [(77, 50)]]
LISTS = [[picture(*size, seed) for size in row] for seed, row in enumerate(ROWS)]
IMAGES = [image for row in LISTS for image in row]


def small(model, backend=""):
    return getattr(transformers, f"{model}ImageProcessor{backend}")(**SMALL[model])


def write(folder, samples):
    with wdsload.ShardWriter(folder) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": str(number), **sample})
    return wdsload.open(folder)


@pytest.fixture(scope="module")
def singles(tmp_path_factory):
    return write(tmp_path_factory.mktemp("singles"), ({"png": image} for image in IMAGES))


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    fields = ({f"{at}.png": image for at, image in enumerate(row)} for row in LISTS)
    samples = ({"json": {"tokens": 1}, **own} for own in fields)
    return write(tmp_path_factory.mktemp("lists"), samples)


def assert_features(found, processor, images, **options):
    """Pixels may be a level apart, or two where both passes of a resize round differently."""
    expected = processor(images, **{"return_tensors": "pt"} | options)
    assert type(found) is type(expected) and [*found] == [*expected]
    settings = vars(processor) | options
    get = lambda name: settings.get(name, getattr(processor, name, None))  # noqa: E731
    level = get("rescale_factor") if get("do_rescale") else 1
    level /= np.min(get("image_std")) if get("do_normalize") else 1
    for key, theirs in expected.items():
        ours = found[key]
        assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
        apart = abs(np.asarray(ours, float) - np.asarray(theirs, float)) / level
        if key == "pixel_values":
            assert apart.max() < 2.01 and (apart > 1.01).mean() < 0.002 and apart.mean() < 0.2
        else:
            assert not apart.any()


@needs_kernel
@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="resizes floats")
@pytest.mark.parametrize("model", SMALL)
def test_the_torchvision_backend_s_levels_are_matched_exactly(model):
    rng, processor = np.random.default_rng(0), small(model)
    compiled, options = wdsload.compile(processor), {"do_rescale": False, "do_normalize": False}
    for size in rng.integers(5, 200, (12, 2)):
        image = Image.fromarray(rng.integers(0, 2, (*size, 3), np.uint8) * 255)
        found, own = (f(image, return_tensors="pt", **options) for f in (compiled, processor))
        assert found["pixel_values"].equal(own["pixel_values"])


def without_python(monkeypatch, compiled, images, **options):
    compiled(IMAGES[0], **options)  # its trial
    with monkeypatch.context() as patch:
        patch.setattr(compiled.__class__, "_preprocess", None)
        return compiled(images, **options)


def random_settings(model, backend, draw):
    settings = {
        "resample": draw.choice([0, 1, 2, 3, 3, *[4] * bool(backend)]),
        "do_rescale": draw.random() < 0.8,
        "do_normalize": draw.random() < 0.8,
        "rescale_factor": draw.choice([1 / 255, 1 / 127.5]),
        "image_mean": draw.choice([0.4, [0.3, 0.5, 0.6]]),
        "image_std": draw.choice([0.5, [0.2, 0.3, 0.25]]),
        "do_convert_rgb": True,
    }
    patch, side = draw.choice([3, 8, 14, 16, 20]), draw.randint(8, 60)
    if model == "Qwen2VL":
        size = {"shortest_edge": (least := draw.randint(1, 4000)), "longest_edge": least * 3}
        sides = {"merge_size": draw.randint(1, 3), "temporal_patch_size": draw.randint(1, 3)}
        return settings | sides | {"patch_size": patch, "size": size}
    if model == "Siglip2":
        return settings | {"patch_size": patch, "max_num_patches": draw.randint(1, 40)}
    crop = {"height": draw.randint(1, side), "width": draw.randint(1, side)}
    size = draw.choice([{"shortest_edge": side}, {"height": side, "width": side + 7}])
    is_cropped = "shortest_edge" in size or draw.random() < 0.5
    return settings | {"size": size, "crop_size": crop, "do_center_crop": is_cropped}


def random_picture(draw):
    size = draw.choice(
        [(1, 1), (2, 5), (380, 2), (4, 300), *[(draw.randint(9, 200), draw.randint(9, 200))] * 4]
    )
    return picture(*size, draw.randrange(99), draw.choice(["RGB", "RGB", "RGB", "L", "RGBA", "P"]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", SMALL)
@needs_kernel
def test_any_settings_give_the_processors_results(model, backend, monkeypatch):
    kind = getattr(transformers, f"{model}ImageProcessor{backend}")
    for seed in range(12 if "2" in model else 4):
        draw = random.Random(f"{model}{backend}{seed}")
        settings = random_settings(model, backend, draw)
        options = {name: settings.pop(name) for name in [*settings] if draw.random() < 0.3}
        options["return_tensors"] = draw.choice(["pt", "pt", "np"])
        processor, images = kind(**settings), [random_picture(draw) for _ in range(3)]
        found = without_python(monkeypatch, wdsload.compile(processor), images, **options)
        assert_features(found, processor, images, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_takes_what_the_processor_takes(backend, monkeypatch):
    processor = small("Qwen2VL", backend)
    compiled, array = wdsload.compile(processor), np.array(IMAGES[0])
    planes = torch.from_numpy(array).permute(2, 0, 1)
    for images in IMAGES[0], array, planes, planes.expand(2, -1, -1, -1), [IMAGES[:2], IMAGES[2:3]]:
        found = without_python(monkeypatch, compiled, images, return_tensors="pt")
        assert_features(found, processor, images)
    found = without_python(monkeypatch, compiled, IMAGES, return_tensors="pt", max_pixels=2000)
    assert_features(found, processor, IMAGES, max_pixels=2000)
    assert_features(compiled(planes / 1, return_tensors="pt"), processor, planes / 1)
    assert type(compiled(IMAGES).pixel_values) is type(processor(IMAGES).pixel_values)
    with pytest.raises(ValueError, match="aspect ratio"):
        compiled(picture(402, 2), return_tensors="pt")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", SMALL)
def test_a_batch_is_what_the_processor_gives_for_its_images(singles, lists, model, backend):
    processor = small(model, backend)
    compiled = pickle.loads(pickle.dumps(wdsload.compile(processor)))
    for data, size in (singles.decode(x="png"), 7), (lists.decode(x="*.png"), 6):
        with data.transform("x", compiled).batch(size).load() as loader:
            assert "compiled" in loader.explain() and "Python" not in loader.explain()
            assert_features(next(iter(loader))["x"], processor, IMAGES)
        assert_features(data.batch(size).transform("x", compiled)[0]["x"], processor, IMAGES)
        assert_features(
            data.map(dict).transform("x", compiled).batch(size)[0]["x"], processor, IMAGES
        )


def test_a_row_without_images_has_empty_tensors(lists):
    data = lists.decode(x="*.png").transform("x", wdsload.compile(small("Qwen2VL")))
    for found in data[1]["x"], data.batch(1)[1]["x"]:
        assert found.pixel_values.shape == (0, 1176) and found.image_grid_thw.shape == (0, 3)


def test_transforms_may_come_before_it(singles):
    processor, data = small("Siglip2"), singles.decode(x="png")
    compiled, mirrored = wdsload.compile(processor), [*map(ImageOps.mirror, IMAGES)]
    flipped = data.transform("x", v2.RandomHorizontalFlip(1)).transform("x", compiled).batch(7)
    assert "Python" not in flipped.load().explain()
    assert_features(flipped[0]["x"], processor, mirrored)
    own = data.transform("x", lambda image: compiled(ImageOps.mirror(image), return_tensors="pt"))
    assert_features(own[2]["x"], processor, mirrored[2])


def count_patches(sample):
    return sample | {"patches": int(sample["x"]["image_grid_thw"].prod(1).sum())}


def test_code_may_read_and_change_a_rows_features(lists):
    processor = small("Qwen2VL")
    data = lists.decode(x="*.png").transform("x", wdsload.compile(processor))
    with data.map(count_patches).batch(6).load(workers=1) as loader:
        (batch,) = loader
    assert_features(batch["x"], processor, IMAGES)
    assert batch["patches"].sum() == len(batch["x"].pixel_values)
    assert_features(copy.deepcopy(data[3]["x"]), processor, LISTS[3])

    def blank_first(sample):
        if sample["__key__"] == "0":
            sample["x"]["pixel_values"].zero_()
        return sample

    changed, count = data.map(blank_first).batch(6)[0]["x"].pixel_values, batch["patches"][0]
    assert not changed[:count].any() and changed[count:].equal(batch["x"].pixel_values[count:])


@pytest.mark.parametrize("merge", [None, lambda samples: {"x": [each["x"] for each in samples]}])
def test_packs_join_their_samples_features(lists, merge):
    processor = small("Qwen2VL")
    data = lists.decode(x="*.png").transform("x", wdsload.compile(processor))
    batch = data.pack_sequences("json.tokens", 3, merge).batch(2)[0]
    images = [image for keys in batch["__keys__"] for key in keys for image in LISTS[int(key)]]
    assert len(images) == len(IMAGES)
    assert_features(batch["x"], processor, images)


def test_a_blend_may_have_sources_without_images(lists, tmp_path):
    processor, texts = small("Qwen2VL"), write(tmp_path, [{"txt": "a"}] * 4)
    photos = lists.decode(x="*.png").transform("x", wdsload.compile(processor))
    sources = {"photos": photos, "texts": texts.decode(text="txt")}
    data = wdsload.blend(sources, {"photos": 3, "texts": 1})
    batch = next(iter(data.batch(8).load()))
    rows = zip(batch["__source__"], batch["__key__"], strict=True)
    images = [image for source, key in rows if source == "photos" for image in LISTS[int(key)]]
    assert_features(batch["x"], processor, images)


def test_features_move_to_the_device(lists):
    data = lists.decode(x="*.png").transform("x", wdsload.compile(small("Siglip2")))
    (batch,) = data.batch(6).load(device="meta")
    assert [value.device.type for value in batch["x"].values()] == ["meta"] * 3


class Darker(transformers.Qwen2VLImageProcessor):
    def resize(self, *arguments, **options):
        return super().resize(*arguments, **options) // 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: Darker(**SMALL["Qwen2VL"]),
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 16}),
        lambda: transformers.DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 99}),
        lambda: transformers.LlavaNextImageProcessor(
            size=8, crop_size=8, image_grid_pinpoints=[[40, 40], [64, 64], [96, 96]]
        ),
        lambda: transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=21),
        lambda: transformers.Siglip2ImageProcessorPil(max_num_patches=9, resample=5),
        lambda: transformers.ViTImageProcessor(do_resize=False, do_pad=True),
    ],
    ids=["subclass", "unknown", "pads", "tiles", "padded crop", "hamming", "padding"],
)
def test_others_run_as_python_with_the_same_result(lists, make):
    processor = make()
    compiled, expected = wdsload.compile(processor), processor(IMAGES, return_tensors="pt")
    data = lists.decode(x="*.png").transform("x", compiled).batch(6)
    assert ("seeded" in data.load().explain()) == (type(processor) is Darker)
    for found in data[0]["x"], compiled(IMAGES, return_tensors="pt"):
        torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


class Noisy(transformers.ViTImageProcessor):
    def resize(self, *arguments, **options):
        return super().resize(*arguments, **options) // int(self.chance.integers(1, 9))


def test_a_subclass_draws_from_each_samples_seed(singles):
    processor = Noisy(size=8)
    processor.chance = np.random.default_rng()
    data = singles.decode(x="png").transform("x", wdsload.compile(processor)).batch(7)
    with data.load(workers=2) as loader:
        assert next(iter(loader))["x"].pixel_values.equal(data[0]["x"].pixel_values)


def test_a_processor_that_takes_a_list_for_each_sample_gets_those(lists):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processor, chosen = transformers.Idefics3ImageProcessor(**sizes), [0, 2, 3]
    data = lists.select(chosen).decode(x="*.png").transform("x", wdsload.compile(processor))
    expected = processor([LISTS[at] for at in chosen], return_tensors="pt")
    torch.testing.assert_close(dict(data.batch(3)[0]["x"]), dict(expected), rtol=0, atol=0)
    assert type(data[0]["x"].data) is dict


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", ["Qwen2VL", "Siglip", "Bit"])
@needs_kernel
def test_print_keeps_its_edges_whichever_pass_comes_first(tmp_path, model, backend):
    dots = np.random.default_rng(0).integers(0, 2, (200, 200), np.uint8) * 255
    pages = [
        Image.fromarray(dots[:h, :w]).convert("RGB") for w, h in [(40, 200), (50, 63), (99, 40)]
    ]
    processor, data = small(model, backend), write(tmp_path, ({"png": page} for page in pages))
    for flips in False, True:
        flipped = data.decode(x="png").transform("x", v2.RandomHorizontalFlip(flips))
        found = flipped.transform("x", wdsload.compile(processor)).batch(3)[0]["x"]
        assert_features(found, processor, [*map(ImageOps.mirror, pages)] if flips else pages)


def test_results_that_cannot_be_stacked_are_refused(singles):
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, do_center_crop=False)
    data = singles.decode(x="png").transform("x", compiled := wdsload.compile(processor)).batch(7)
    with pytest.raises(wdsload.UsageError, match="a height and a width"):
        data[0]
    compiled.size = type(processor.size)(height=8, width=9)
    assert_features(next(iter(data.load()))["x"], processor, IMAGES)


def test_an_image_that_the_processor_refuses_is_a_bad_sample(tmp_path):
    whole = io.BytesIO()
    IMAGES[0].save(whole, "png")
    files = IMAGES[0], picture(402, 2), IMAGES[1], whole.getvalue()[:200]
    write(tmp_path, ({"0.png": IMAGES[2], "1.png": file} for file in files))
    compiled = wdsload.compile(small("Qwen2VL"))
    data = wdsload.open(tmp_path).decode(x="*.png").transform("x", compiled)
    with pytest.raises(wdsload.DataError, match=r"'1'.*'1.png'.*402x2.*aspect ratio"):
        data.batch(2)[0]
    lenient = wdsload.open(tmp_path, on_error="skip", max_bad_share=1)
    (batch,) = lenient.decode(x="*.png").transform("x", compiled).batch(4).load()
    assert batch["__valid__"].tolist() == [True, False, True, False]


def test_it_serves_in_a_full_processor(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    tokenizer.add_tokens(["<|image_pad|>", "<|video_pad|>"])
    others = tokenizer, transformers.Qwen2VLVideoProcessor()
    theirs = transformers.Qwen2VLProcessor(small("Qwen2VL"), *others)
    ours = transformers.Qwen2VLProcessor(wdsload.compile(small("Qwen2VL")), *others)
    ours = pickle.loads(pickle.dumps(ours))
    call = {"text": ["<|image_pad|>" * 2, "<|image_pad|>"], "padding": True, "return_tensors": "pt"}
    call["images"] = [IMAGES[:2], IMAGES[2:3]]
    expected = theirs(**call)
    ours(**call)
    with monkeypatch.context() as patch:
        patch.setattr(transformers.Qwen2VLImageProcessor, "_preprocess", None)
        torch.testing.assert_close(dict(ours(**call)), dict(expected), rtol=0, atol=0.04)

    ours.image_processor.merge_size = theirs.image_processor.merge_size = 1
    assert ours(**call).input_ids.equal(theirs(**call).input_ids)
    assert ours.to_json_string() == theirs.to_json_string()
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoProcessor.from_pretrained(tmp_path).image_processor
    assert type(loaded) is transformers.Qwen2VLImageProcessor and loaded.merge_size == 1


def by_rows(batch):
    return batch | {"x": batch["x"].pixel_values.split(batch["patches"].tolist())}


def test_the_promises_hold(lists):
    data = lists.repeat(5).shuffle(seed=1).decode(x="*.png")
    data = data.transform("x", wdsload.compile(small("Qwen2VL"))).map(count_patches)
    check_promises(lambda size: data.batch(global_size=size).map(by_rows))
