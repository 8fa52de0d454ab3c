#!/usr/bin/env python
"""Pack a musubi-tuner dataset config: the same as `wdsload pack kohya SRC OUT`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "kohya", *sys.argv[1:]]))
