"""Once, equal steps, the same batches anywhere and exact resume, for each recipe."""

from collections import Counter

import pytest

from tests.support import raw_sources as raw
from tests.support.packing import read_samples
from tests.support.promises import check_promises, keys_of, loaders, run_job
from wdsload import recipes
from wdsload.transforms import character_tokenizer

TOKENIZER = character_tokenizer(["?", *"0123456789"], unknown="?")


@pytest.mark.parametrize("source", ["captcha", "emnist", "formulas", "prompts"])
@pytest.mark.parametrize("train", [True, False])
def test_the_promises_hold(tmp_path, source, train):
    raw.write_matlab(tmp_path / "a.mat", range(29))
    src, flags, options = {
        "captcha": lambda: (raw.write_captchas(tmp_path / "in", 25), [], {}),
        "emnist": lambda: (tmp_path / "a.mat", ["--no-balance"], {}),
        "formulas": lambda: (
            raw.write_formulas(tmp_path / "in", 19),
            [],
            {"width": 96, "height": 16},
        ),
        "prompts": lambda: (
            *(raw.write_prompts(tmp_path / "in", 16), []),
            {"size": 16, "repeats": 2, "tokenizer": TOKENIZER},
        ),
    }[source]()
    out = raw.pack(source, src, tmp_path / "out", "--max-count", 5, *flags)
    data = getattr(recipes, source)(out, train=train, **options)
    keys = list(read_samples(out)) * (options.get("repeats", 1) if train else 1)
    check_promises(lambda size: data.batch(global_size=size), keys)


def test_the_promises_hold_for_kohya(tmp_path):
    for number in range(9):
        size = (90, 30) if number % 3 else (40, 40)
        raw.captioned(raw.write_image(tmp_path / "stills" / f"{number}.png", size, seed=number))
    raw.captioned(raw.write_video(tmp_path / "clips" / "v.mp4", 13))

    def recipe(batch_size):
        """The size is per rank and fixed by the config, so each world size has its own pack."""
        config = raw.write_config(
            tmp_path / "c.toml",
            {"image_directory": "stills", "num_repeats": 3},
            {"video_directory": "clips", "target_frames": [1, 5], "frame_extraction": "slide"},
            **{"resolution": 32, "enable_bucket": True, "batch_size": batch_size},
        )
        out = raw.pack("kohya", config, tmp_path / f"out{batch_size}")
        return recipes.kohya(out, tokenizer=TOKENIZER)

    by_world = {world: recipe(6 // world) for world in (1, 2, 3)}
    expected, _ = run_job(loaders(by_world[1], 1))
    assert Counter(Counter(keys_of(expected)).values()) == {3: 9, 1: 13 + 9}
    for world, workers in (1, 2), (2, 1), (3, 0):
        ranks = loaders(by_world[world], world, workers)
        assert {len(loader) for loader in ranks} == {len(expected)}
        assert run_job(ranks)[0] == expected

    before, state = run_job(loaders(by_world[2], 2, 1), 3)
    assert before + run_job(loaders(by_world[2], 2, 0, state))[0] == expected
    on_three_ranks = run_job(loaders(by_world[2], 3, 0, state))[0]
    assert Counter(keys_of(before + on_three_ranks)) == Counter(keys_of(expected))
