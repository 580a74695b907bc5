"""The forms in which a run is printed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from precision_lab.errors import InputError

if TYPE_CHECKING:
    from precision_lab.runs.results import Run

FORMS = ("--json", "--markdown")
Form = str | None


def print_in_form(run: "Run", form: Form) -> None:
    from precision_lab.report.exchange import run_as_json, run_as_markdown
    from precision_lab.report.terminal import print_run

    if form:
        print((run_as_json if form == "--json" else run_as_markdown)(run), flush=True)
    else:
        print_run(run)


def without_form(words: Sequence[str]) -> tuple[list[str], Form]:
    """The other words, and the option that says in what form to print, if there is one."""
    forms = [form for form in FORMS if form in words]
    if len(forms) > 1:
        raise InputError("Give --json or --markdown. `report RUN` prints a stored run in the other.")
    return [word for word in words if word not in forms], forms[0] if forms else None
