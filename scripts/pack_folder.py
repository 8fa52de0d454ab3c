#!/usr/bin/env python
"""Pack a folder of images: the same as `wdsload pack folder SRC OUT [options]`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "folder", *sys.argv[1:]]))
