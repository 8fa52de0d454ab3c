"""A saved selection of release 6625870 reads the CSV files that it joins as it did then."""

from collections.abc import Iterable, Mapping
from typing import Any

# "NA" was text, "nan" a float and "+4412345678" a number, and "0,5" a fraction in any file.
_FIRST_FORMS = {"GAP": "TEXT", "NAN": "POINT", "PHONE": "LONG_WHOLE"}


def cell_rules_of(join: Mapping[str, Any]) -> Any:
    return join.get("cell_rules", 1)


def upgraded_forms(forms: Iterable[str], cell_rules: int) -> list[str]:
    """The forms of cells that give a column the type that `forms` had under these rules."""
    if cell_rules > 1:
        return list(forms)
    return [_FIRST_FORMS.get(form, form) for form in forms if form != "AMONG_COMMAS"]
