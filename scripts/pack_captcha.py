#!/usr/bin/env python
"""Pack captchas named after their answers: the same as `wdsload pack captcha SRC OUT`."""

import sys

from wdsload.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", "captcha", *sys.argv[1:]]))
