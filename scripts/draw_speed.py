"""Draw the README's speed chart from docs/reference/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
CHART = DOCS / "images" / "speed.svg"
HEADER = "| Loader | Images/s | CPU ms/image |"
WIDTH, LEFT, LONGEST, TOP, ROW = 640, 150, 420, 44, 28


def read_rates(page: str) -> dict[str, int]:
    """Each loader's images a second, fastest first."""
    if HEADER not in page:
        raise SystemExit(f"docs/reference/performance.md has no table that starts with {HEADER!r}")
    table = page[page.index(HEADER) :].partition("\n\n")[0]
    rows = re.findall(r"^\| ([^|]+) \| (\d[\d,]*) \|", table, re.MULTILINE)
    rates = {name: int(rate.replace(",", "")) for name, rate in rows}
    return dict(sorted(rates.items(), key=lambda item: -item[1]))


def draw(rates: dict[str, int]) -> str:
    height = TOP + ROW * len(rates) + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">'
        "Images a second on two CPU cores: ImageNet JPEGs, random crop and flip</text>",
    ]
    for row, (name, rate) in enumerate(rates.items()):
        top, length = TOP + ROW * row, round(LONGEST * rate / max(rates.values()))
        loader = escape(name.partition(",")[0])
        colour = "#0b63c5" if loader == "wdsload" else "#a5adb6"
        lines += [
            f'<text x="{LEFT - 8}" y="{top + 15}" text-anchor="end">{loader}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 15}">{rate:,}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(read_rates((DOCS / "reference/performance.md").read_text())))
    print(f"Wrote {CHART}")
