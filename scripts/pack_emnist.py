#!/usr/bin/env python
"""Pack EMNIST or MNIST: the same as `wdsload pack emnist SRC OUT`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "emnist", *sys.argv[1:]]))
