"""The verbs that read stored runs: `report` and `diff`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from precision_lab.analysis.budgets import DIFF_TOLERANCE
from precision_lab.cli.forms import print_for_others, without_form
from precision_lab.errors import InputError
from precision_lab.exits import Status
from precision_lab.records import Lowered, Record, validate
from precision_lab.report.lines import print_pairs, say
from precision_lab.studies.experiments import charts_of, parse_overrides
from precision_lab.studies.keys import Location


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
    tolerance: float = pydantic.Field(DIFF_TOLERANCE, ge=0)


def diff_verb(words: Sequence[str]) -> int:
    words, form = without_form(words)
    folders, given = folders_and_overrides(words)
    keys = validate(_DiffKeys, given)
    if len(folders) != 2:
        raise InputError("Name two runs, the old and the new, as in `diff baseline results fail_on=worse`.")

    from precision_lab.report.changes import compare_runs
    from precision_lab.report.exchange import changes_as_json, changes_as_markdown
    from precision_lab.runs.results import newest_run
    from precision_lab.runs.verdicts import GATE_TRIPPED

    old, new = (newest_run(Path(folder).expanduser()) for folder in folders)
    changes = compare_runs(old, new, keys.tolerance)
    if keys.fail_on:
        changes.check_same_text()
    is_tripped = {"worse": changes.is_worse, "changed": changes.has_changed, None: False}[keys.fail_on]
    if form:
        print((changes_as_json if form == "--json" else changes_as_markdown)(changes, is_tripped))
    else:
        say(f"{new.path} against {old.path}\n", style="bold")
        say("\n".join([*changes.findings, *[GATE_TRIPPED] * is_tripped]))
        for sentence in changes.cautions:
            say(f"warning: {sentence}", stderr=True)
    return Status.GATE_TRIPPED if is_tripped else Status.DONE
