"""The forms in which a run is printed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from precision_lab.errors import InputError

if TYPE_CHECKING:
    from precision_lab.runs.results import Run

FORMS = ("--json", "--markdown")
Form = str | None


def print_in_form(run: "Run", form: Form) -> None:
    """Prints a run that has just ended."""
    from precision_lab.report.quoting import asked_to_quote
    from precision_lab.report.terminal import print_run

    if form:
        print_for_others(run, form, quote=asked_to_quote(run))
    else:
        print_run(run)


def print_for_others(run: "Run", form: str, *, quote: bool) -> None:
    from precision_lab.report.exchange import run_as_json, run_as_markdown

    print((run_as_json if form == "--json" else run_as_markdown)(run, quote=quote), flush=True)


def without_form(words: Sequence[str]) -> tuple[list[str], Form]:
    """The other words, and the option that says in what form to print, if there is one."""
    forms = [form for form in FORMS if form in words]
    if len(forms) > 1:
        raise InputError("Give --json or --markdown. `report RUN` prints a stored run in the other.")
    return [word for word in words if word not in forms], forms[0] if forms else None
