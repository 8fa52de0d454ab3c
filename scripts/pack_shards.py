#!/usr/bin/env python
"""Pack shards anew: the same as `wdsload pack shards SRC OUT [options]`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "shards", *sys.argv[1:]]))
