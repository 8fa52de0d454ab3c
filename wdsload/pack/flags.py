"""Types for the values of command-line flags."""

import argparse
import math
import re
from collections.abc import Callable
from fractions import Fraction


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\d[\d_]{0,30}(?<!_)", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return whole_number


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0.1 <= value <= 1e6:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of seconds from 0.1, such as 10"
        )
    return value


def share(text: str) -> Fraction:
    """An option from 0 to 1, kept exact so that 0.29 of 100 is 29."""
    try:
        value = Fraction(text)
    except (ValueError, ZeroDivisionError):
        value = None
    if value is None or not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1, such as 0.1")
    return value
