"""Draw the README's speed chart from its table of the fastest peer for each kind of work."""

import re
from html import escape
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "docs" / "images" / "speed.svg"
HEADER = "| Work | wdsload | Fastest peer | Its rate |"
WIDTH, LEFT, LONGEST, TOP, BAR, ROW = 760, 290, 340, 44, 16, 44


class Race(NamedTuple):
    work: str
    ours: float
    peer: str
    theirs: float


def read_races(page: str) -> list[Race]:
    """A rate may be followed by its unit. Further columns are ignored."""
    if HEADER not in page:
        raise SystemExit(f"README.md has no table that starts with {HEADER!r}")
    races = []
    for line in page[page.index(HEADER) :].partition("\n\n")[0].splitlines()[2:]:
        plain = re.sub(r"\]\([^)]*\)|[\[`]", "", line)
        work, ours, peer, theirs = (cell.strip() for cell in plain.split("|")[1:5])
        rates = [float(cell.split()[0].replace(",", "")) for cell in (ours, theirs)]
        races.append(Race(work, rates[0], peer, rates[1]))
    return races


def draw(races: list[Race]) -> str:
    """Kinds of work differ in their units, so each peer's bar has the same length."""
    unit = LONGEST / max(1, *(race.ours / race.theirs for race in races))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" '
        f'height="{TOP + ROW * len(races)}" font-family="sans-serif" font-size="13" '
        'fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="26" font-size="14" font-weight="bold">'
        "Speed beside the fastest peer, on the same two CPU cores</text>",
    ]
    for row, race in enumerate(races):
        top, lead = TOP + ROW * row, race.ours / race.theirs
        work = escape(race.work, quote=False)
        lines.append(f'<text x="{LEFT - 8}" y="{top + BAR + 4}" text-anchor="end">{work}</text>')
        ours = top, round(unit * lead), "#0b63c5", f"wdsload, {lead:.1f}\N{MULTIPLICATION SIGN}"
        theirs = top + BAR, round(unit), "#a5adb6", escape(race.peer, quote=False)
        for y, length, colour, label in ours, theirs:
            lines += [
                f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 1}" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6}" y="{y + 12}">{label}</text>',
            ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(read_races((ROOT / "README.md").read_text("utf-8"))), "utf-8")
    print(f"Wrote {CHART}")
