"""What every study's run must be like on a terminal."""

import contextlib
import io
import math
import re
import shlex
from unittest import mock

from precision_lab.report.terminal import print_run
from precision_lab.runs.findings import Kind
from precision_lab.studies.experiments import get_experiment, parse_overrides

WIDTH, MOST_LINES = 80, 28
TRAINING_WORDS = re.compile(r"optimi[sz]er|loss.scale|master weight", re.IGNORECASE)


def printed(run):
    with mock.patch.dict("os.environ", COLUMNS=str(WIDTH)), contextlib.redirect_stdout(io.StringIO()) as output:
        print_run(run)
    return output.getvalue()


def lines_on_screen(text):
    """A user's paths are far shorter than pytest's."""
    text = re.sub(r"/[^\s,]*/pytest-\d+/(popen-gw\d+/)?[^/\s]+", "results", text)
    return sum(math.ceil(len(line) / WIDTH) or 1 for line in text.splitlines())


def job_in(finding):
    given = parse_overrides(shlex.split(finding.code.partition(" run ")[2]))
    (job,) = get_experiment(given.pop("exp")).jobs(given)
    return job


def check_printed_form(run):
    text = printed(run)
    assert lines_on_screen(text) <= MOST_LINES, text
    (rule,) = re.findall("─+", text)
    assert len(rule) <= WIDTH, text
    assert all(finding in text for finding in run.findings_of(Kind.CAUTION)) and str(run.path / "report.html") in text
    for step in run.findings_of(Kind.NEXT):
        if step.code.startswith("python -m precision_lab"):
            assert job_in(step) and '"accumulate_every"' not in step.code  # which a regime's JSON would have
    if not run.manifest["trains"]:
        assert not TRAINING_WORDS.search(text + (run.path / "report.html").read_text("utf-8"))
