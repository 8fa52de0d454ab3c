#!/usr/bin/env python
"""Pack a CSV of images and prompts: the same as `wdsload pack prompts SRC OUT`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "prompts", *sys.argv[1:]]))
