#!/usr/bin/env python
"""Pack formula images and their LaTeX: the same as `wdsload pack formulas SRC OUT`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "formulas", *sys.argv[1:]]))
