"""Printing. Everything goes out as plain text, so that no user's words are read as markup or escapes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from precision_lab.errors import plain
from precision_lab.report.differences import about_conditions
from precision_lab.report.lines import say
from precision_lab.report.provenance import emulated, heading
from precision_lab.runs.findings import Finding, Kind
from precision_lab.runs.results import Run
from precision_lab.runs.store import REPORT
from precision_lab.runs.verdicts import GATE_TRIPPED

_LINES = 25  # that a run aims to print
_ANSWER_LINES = 8  # that its answer may take, however long the rest is
_AROUND_TABLE = 4  # lines: the header, its rule, and a blank one at each end


def print_run(run: Run) -> None:
    """The answer, one table and the next command. Only the answer is ever cut short, and the report has it whole."""
    title = f"{heading(run.manifest)}\n"
    cautions = [*run.findings_of(Kind.CAUTION), *about_conditions(run)]
    closing = [*run.findings_of(Kind.NEXT)[:1], f"Stored in {run.path}", f"The rest is in {run.path / REPORT}"]
    if names := emulated(run.manifest):
        cautions.append(f"Emulated: {', '.join(names)}.")
    if run.manifest["gate_tripped"]:
        closing.append(GATE_TRIPPED)
    room = _LINES - _count_lines([title, *cautions, *closing]) - len(run.brief) - _AROUND_TABLE

    say(title, style="bold")
    for sentence in [*_fitting(run.findings_of(Kind.ANSWER), max(room, _ANSWER_LINES)), *cautions]:
        _say_wrapped(Finding.of(sentence, Kind.ANSWER))
    print_table(run.brief, paged=False)
    for sentence in closing:
        say(sentence)


def _count_lines(texts: Iterable[str]) -> int:
    """As this terminal wraps them. A pipe counts as 80 columns."""
    width = Console().width
    return sum(max(math.ceil(cell_len(line) / width), 1) for text in texts for line in plain(text).split("\n"))


def _say_wrapped(finding: Finding) -> None:
    """A terminal breaks its sentence between words. A pipe gets one line, in which a search finds any phrase."""
    console = Console()
    if console.is_terminal and not finding.code:
        console.print(Text(plain(finding.sentence)))
    else:
        say(finding)


def _fitting(answer: Sequence[Finding], room: int) -> Sequence[str]:
    """As many of its findings as there is room for. If even the first is too long, the end of its code goes."""
    if _count_lines(answer) <= room + 1:  # the line that would tell of a cut
        return answer
    kept: list[str] = [*answer[: _most_that_fit(answer, room)]]
    if not kept:
        sentence, code = answer[0].sentence, answer[0].code.splitlines()
        kept = [Finding(sentence, "\n".join(code[: _most_that_fit(code, room - _count_lines([sentence]))]))]
    return kept if kept == list(answer) else [*kept, "… The report has the whole answer."]


def _most_that_fit(texts: Sequence[str], room: int) -> int:
    return sum(total <= room for total in itertools.accumulate(_count_lines([text]) for text in texts))


def print_table(frame: pd.DataFrame, *, justify: Any = "right", paged: bool = True) -> None:
    """No cell is ever cut short. If `paged`, columns that do not fit the terminal go into a further table."""
    console = Console()
    first = [plain(frame.index.name or ""), *map(plain, frame.index)]
    columns = [[plain(name), *map(plain, frame[name])] for name in frame.columns]
    while columns:
        page = [first, columns.pop(0)]
        while columns and (not paged or _width([*page, columns[0]]) <= console.width):
            page.append(columns.pop(0))
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column in page:
            table.add_column(Text(column[0]), justify="left" if column is first else justify, no_wrap=True)
        for row in list(zip(*page, strict=True))[1:]:
            table.add_row(*map(Text, row))
        console.print()
        Console(width=_width(page)).print(table)
    console.print()


def _width(columns: list[list[str]]) -> int:
    return sum(max(map(cell_len, column)) + 3 for column in columns) - 3
