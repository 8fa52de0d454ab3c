#!/usr/bin/env python
"""Pack COCO: the same as `wdsload pack coco ANNOTATIONS IMAGES OUT [options]`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "coco", *sys.argv[1:]]))
