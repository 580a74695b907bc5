"""Tables as a page shows them: text in rows, abridged where they are long."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from precision_lab.report.numbers import count_of, scientific

MOST_ROWS = 40
MOST_SUMMARY_ROWS = 200
MOST_CHARACTERS = 400  # in a cell
_LINE = 112  # characters that fit across the page

_Columns = dict[tuple[str, str], list[str]]  # cells, by a column's name and its run's letter
RowKey = str | tuple[str, str]  # of a row that is indented under another: (that one, its own label)
Cells = dict[RowKey, str]  # a column of a printed table


@dataclass(frozen=True)
class Listing:
    """A stored table."""

    name: str
    size: str
    columns: Sequence[str]
    is_number: Sequence[bool]
    rows: Sequence[Sequence[str]]
    note: str


@dataclass(frozen=True)
class Headline:
    """The table that a run prints, or those of several runs with like columns next to each other."""

    title: str
    columns: Sequence[tuple[str, str]]  # a name, and the letter of its run
    rows: Sequence[tuple[str, Sequence[str]]]


def by_column(columns: Mapping[str, Cells]) -> pd.DataFrame:
    keys = list(dict.fromkeys(key for cells in columns.values() for key in cells))
    labels = [key if isinstance(key, str) else f"  {key[1]}" for key in keys]
    return pd.DataFrame({name: [cells.get(key, "-") for key in keys] for name, cells in columns.items()}, labels)


def by_row(rows: Mapping[str, Mapping[str, str]], title: str) -> pd.DataFrame:
    """A table for a terminal, in the order of `rows`. `title` stands over their names."""
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name=title)).fillna("-")


def listing(name: str, table: pd.DataFrame) -> Listing:
    shown, which = _abridge(table, MOST_SUMMARY_ROWS if name == "summary" else MOST_ROWS)
    note = f"Abridged to {which}: {len(shown):,} of {len(table):,} rows. All are in {name}.parquet." if which else ""
    is_number = [pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes]
    # pandas also writes NaN for absent text, which is no numerical failure.
    rows = [
        [_cell(value, absent="NaN" if numeric else "–") for value, numeric in zip(row, is_number, strict=True)]
        for row in shown.itertuples(index=False, name=None)
    ]
    return Listing(name, count_of(len(table), "row"), list(map(str, table.columns)), is_number, rows, note)


def headlines(displays: Mapping[str, Mapping[str, Any]]) -> list[Headline]:
    """From each run's `display`, by letter. Those with the same rows share a table, cut to fit the page."""
    alike: dict[tuple[Any, ...], dict[str, Mapping[str, Any]]] = {}
    for letter, display in displays.items():
        alike.setdefault((display["title"] or "", *display["index"]), {})[letter] = display
    made = []
    for (title, *index), group in alike.items():
        names = dict.fromkeys(name for display in group.values() for name in display["columns"])
        blocks = [
            {
                (str(name), letter): [str(row[display["columns"].index(name)]) for row in display["data"]]
                for letter, display in group.items()
                if name in display["columns"]
            }
            for name in (names if index else ())
        ]
        for cells in _pages(blocks, _LINE - max(map(len, map(str, [title, *index])))):
            rows = [(str(label), [column[i] for column in cells.values()]) for i, label in enumerate(index)]
            made.append(Headline(title, list(cells), rows))
    return made


def _pages(blocks: Sequence[_Columns], room: int) -> list[_Columns]:
    """Joins blocks while they fit in `room` characters. A block is one name's columns, which stay together."""
    pages: list[_Columns] = []
    for block in blocks:
        joined = (pages[-1] | block) if pages else {}
        if 0 < sum(max(len(name) + 3, *map(len, cells)) + 3 for (name, _), cells in joined.items()) <= room:
            pages[-1] = joined
        else:
            pages.append(block)
    return pages


def _abridge(table: pd.DataFrame, most: int) -> tuple[pd.DataFrame, str]:
    """The first rows alone would all be the reference's, so each regime or format gets its share."""
    if len(table) <= most:
        return table, ""
    key = next((key for key in ("regime", "format") if key in table and 1 < table[key].nunique() <= most), None)
    if key is None:
        return table.head(most), "its start"
    each = most // table[key].nunique()
    return table.groupby(key, sort=False, dropna=False).head(each), f"the first {each} of each {key}"


def _number(value: float) -> str:
    if value.is_integer() and abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:,.6g}" if 0.01 <= abs(value) < 1e6 else scientific(value)


def _cell(value: Any, absent: str) -> str:
    if value is None or value is pd.NA:
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return absent if np.isnan(value) else _number(float(value))
    words = str(value.tolist() if isinstance(value, np.ndarray) else value).replace("\n", "↵")
    return words if len(words) <= MOST_CHARACTERS else f"{words[:MOST_CHARACTERS]}… ({len(words):,} characters)"
