"""Ready pipelines for what `wdsload pack <source>` writes.

Each is a short composition of public stages: copy one to change it. All take `seed`, `train`
(by default true for the train split; false gives stored order without augmentation or repeats),
and the options of `wdsload.open`: `storage_options`, `cache_dir`, `cache_size` and `on_error`.
"""

from wdsload.recipes._captcha import captcha
from wdsload.recipes._coco import coco
from wdsload.recipes._emnist import emnist
from wdsload.recipes._formulas import formulas
from wdsload.recipes._kohya import kohya
from wdsload.recipes._prompts import prompts

__all__ = ["captcha", "coco", "emnist", "formulas", "kohya", "prompts"]
