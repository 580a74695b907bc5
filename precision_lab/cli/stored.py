"""The verbs that read stored runs: `report` and `diff`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic

from precision_lab.cli.forms import Form, print_for_others, without_form
from precision_lab.errors import InputError
from precision_lab.exits import Status
from precision_lab.records import Lowered, Record, validate
from precision_lab.report.lines import print_pairs, say
from precision_lab.studies.experiments import charts_of, parse_overrides
from precision_lab.studies.keys import Location

if TYPE_CHECKING:
    from precision_lab.report.changes import Changes


class _ReportKeys(Record):
    out: Location | None = None
    quote: bool = False


def folders_and_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    is_folder = {word: ("=" not in word and word[:2] != "--") or Path(word).expanduser().is_dir() for word in words}
    return list(filter(is_folder.get, words)), parse_overrides(word for word in words if not is_folder[word])


def report_verb(words: Sequence[str]) -> int:
    words, form = without_form(words)
    folders, given = folders_and_overrides(words)
    keys = validate(_ReportKeys, given)
    if not folders:
        raise InputError("Name the folders of runs, as in `report results/20250101-120000-train-1a2b3c`.")

    from precision_lab.report.export import export, run_folder
    from precision_lab.runs.results import open_finished

    if form:
        if keys.out:
            raise InputError(f"{form} prints, and writes no page. Leave out= out, and redirect the output.")
        for run in [open_finished(run_folder(folder)) for folder in folders]:
            print_for_others(run, form, quote=keys.quote)
        return Status.DONE
    made = export(folders, keys.out, charts_of, quote=keys.quote)
    if len(made.runs) > 1:
        print_pairs({letter: run.name for letter, run in made.runs.items()})
    for sentence in (*made.differences, *made.omissions):
        say(f"warning: {sentence}", stderr=True)
    say(f"Wrote {made.page}")
    return Status.RUN_DAMAGED if made.omissions else Status.DONE


class _DiffKeys(Record):
    fail_on: Annotated[Literal["worse", "changed"] | None, Lowered] = None
    tolerance: float | None = pydantic.Field(None, ge=0)


def diff_verb(words: Sequence[str]) -> int:
    words, form = without_form(words)
    folders, given = folders_and_overrides(words)
    keys = validate(_DiffKeys, given)
    if len(folders) != 2:
        raise InputError("Name two runs, the old and the new, as in `diff baseline results fail_on=worse`.")

    from precision_lab.report.changes import compare_pairs
    from precision_lab.report.matching import match_runs

    matches = match_runs(*(Path(folder).expanduser() for folder in folders))
    compared = compare_pairs(matches.pairs, keys.tolerance)
    if keys.fail_on:
        for changes in compared:
            changes.check_same_text()
    for changes in compared:
        _print_changes(changes, form, is_tripped=changes.trips(keys.fail_on))
    if earlier := [run.name for run in matches.passed_over]:
        say(f"warning: {folders[0]} has earlier runs, which are not compared: {', '.join(earlier)}.", stderr=True)
    return Status.GATE_TRIPPED if any(changes.trips(keys.fail_on) for changes in compared) else Status.DONE


def _print_changes(changes: "Changes", form: Form, *, is_tripped: bool) -> None:
    from precision_lab.report.exchange import changes_as_json, changes_as_markdown
    from precision_lab.report.provenance import swept
    from precision_lab.runs.verdicts import GATE_TRIPPED

    if form:
        print((changes_as_json if form == "--json" else changes_as_markdown)(changes, is_tripped))
        return
    paths = " against ".join(str(run.path) for run in reversed(changes.runs.values()))
    say(" | ".join([paths, *swept(changes.latest.manifest)]) + "\n", style="bold")
    say("\n".join([*changes.findings, GATE_TRIPPED] if is_tripped else changes.findings) + "\n")
    for sentence in changes.cautions:
        say(f"warning: {sentence}", stderr=True)
