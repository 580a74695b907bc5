"""Runs, and what changed between two, for other readers: JSON for a script, and Markdown for a pull request."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from precision_lab.errors import plain
from precision_lab.report.changes import Changes
from precision_lab.report.differences import cautions
from precision_lab.report.provenance import heading, swept
from precision_lab.report.quoting import to_pass_on
from precision_lab.runs.findings import Finding, Kind
from precision_lab.runs.results import Run
from precision_lab.runs.verdicts import GATE_TRIPPED

# An underscore inside a word is no markup, and most regimes' names have one.
_MARKUP = re.compile(r"[\\`*\[\]<>|#~&$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")


def run_as_json(run: Run, *, quote: bool = False) -> str:
    run = to_pass_on(run, quote=quote)
    return _line(
        path=str(run.path),
        experiment=run.manifest["experiment"],
        sweep=run.manifest["sweep"],
        verdicts=run.verdicts,
        gate_tripped=run.manifest["gate_tripped"],
        findings=run.findings,
        summary=_records(run.summary),
    )


def changes_as_json(changes: Changes, gate_tripped: bool) -> str:
    return _line(
        old=str(changes.old.path) if changes.old else None,
        new=str(changes.new.path) if changes.new else None,
        sweep=changes.latest.manifest["sweep"],
        gate_tripped=gate_tripped,
        findings=changes.findings,
        cautions=changes.cautions,
        changes=_records(changes.table.drop(columns="statement")),
    )


def run_as_markdown(run: Run, *, quote: bool = False) -> str:
    run = to_pass_on(run, quote=quote)
    shown = run.shown
    rows = [[shown.index.name or "", *shown.columns], *shown.itertuples(name=None)]
    return _document(
        heading(run.manifest),
        _bullets([*cautions(run), *run.answer]),
        _table(rows) if len(shown) else "",
        _folded("Details", run.findings_of(Kind.DETAIL)),
        _folded("Method and caveats", run.notes),
    )


def changes_as_markdown(changes: Changes, gate_tripped: bool) -> str:
    manifest, names = changes.latest.manifest, [run.name for run in reversed(changes.runs.values())]
    title = f"{' '.join([manifest['experiment'], *swept(manifest)])}: {' against '.join(names)}"
    findings = [GATE_TRIPPED, *changes.findings] if gate_tripped else changes.findings
    return _document(title, _bullets(findings), _folded("What else differs between the runs", changes.cautions))


def _line(**fields: Any) -> str:
    return json.dumps(fields, allow_nan=False)


def _records(table: pd.DataFrame) -> list[Mapping[Any, Any]]:
    """JSON has no NaN or infinity, so they are null. pandas's own writer would round the rest."""

    def cell(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return [{name: cell(value) for name, value in row.items()} for row in table.to_dict("records")]


def _document(title: str, *blocks: str) -> str:
    return "\n\n".join(filter(None, [f"### {_text(title)}", *blocks])) + "\n"


def _text(value: Any) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(plain(value).split()))


def _bullets(findings: Iterable[str]) -> str:
    lines = []
    for finding in (Finding.of(text, Kind.DETAIL) for text in findings):
        lines.append(f"- {_text(finding.sentence)}")
        if code := finding.code:
            fence = "`" * max([2, *map(len, re.findall("`+", code))]) + "`"
            lines += [f"  {line}" for line in [fence, *plain(code).splitlines(), fence]]
    return "\n".join(lines)


def _table(rows: Sequence[Sequence[Any]]) -> str:
    header, *body = ([_indented(str(label)), *map(_text, cells)] for label, *cells in rows)
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])


def _indented(label: str) -> str:
    """Markdown would drop its leading spaces."""
    return f"&emsp;{_text(label)}" if label.startswith(" ") else _text(label)


def _folded(title: str, findings: Sequence[str]) -> str:
    return f"<details><summary>{title}</summary>\n\n{_bullets(findings)}\n\n</details>" if findings else ""
