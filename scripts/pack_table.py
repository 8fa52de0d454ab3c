#!/usr/bin/env python
"""Pack a table of images: the same as `wdsload pack table SRC OUT [options]`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "table", *sys.argv[1:]]))
