"""Results as tables. A column's name gives its unit."""

from typing import Any, NamedTuple

Row = dict[str, Any]
LEAD = "wdsload's lead"


class Table(NamedTuple):
    title: str
    rows: list[Row]

    def __str__(self) -> str:
        names = list(dict.fromkeys(name for row in self.rows for name in row if name != "note"))
        lines = [names, *([_shown(row.get(name)) for name in names] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        notes = ["", *(row.get("note", "") for row in self.rows)]
        text = [self.title]
        for (first, *rest), note in zip(lines, notes, strict=True):
            cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
            text.append(f"  {'  '.join(cells).rstrip():{widths[0]}}  {note}".rstrip())
        if peer := self.fastest_peer():
            text.append(f"  Fastest peer: {peer['loader']}. {LEAD}: {peer[LEAD]:.2f}x")
        return "\n".join(text)

    def fastest_peer(self) -> Row | None:
        peers = [row for row in self.rows if LEAD in row and "loader" in row]
        peers = [row for row in peers if not row["loader"].startswith("wdsload")]
        return min(peers, key=lambda row: row[LEAD], default=None)


def _shown(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"
