import re
import threading

import pandas as pd
import pytest

from precision_lab.progress import announce
from precision_lab.report import watching
from precision_lab.report.watching import pause_after
from precision_lab.runs.findings import with_code
from precision_lab.runs.results import open_run
from precision_lab.studies.base import Outcome
from precision_lab.studies.recording import store
from tests.printing import MOST_LINES, lines_on_screen, printed
from tests.stored_runs import new_run

TABLE = pd.DataFrame({"KL": ["1", "2"]}, ["a", "b"])
LONG = [f"Sentence {number} goes on{' and on' * 20}." for number in range(30)]


@pytest.fixture
def run_of(tmp_path):
    def make(answer, conditions=(), **fields):
        folder = new_run(tmp_path, **dict(conditions))
        store(Outcome({"summary": pd.DataFrame({"x": [1]})}, TABLE, answer, **fields), folder)
        return open_run(folder.path)

    return make


@pytest.mark.parametrize("answer", [LONG, [with_code("Keep these:", "\n".join(LONG))]])
def test_a_long_answer_is_cut_to_the_screen_and_the_report_has_it_whole(answer, run_of):
    run = run_of(answer, details=["A detail."], next_steps=["Do this.", "Do that."], notes=["A method."])
    text, page = printed(run), (run.path / "report.html").read_text("utf-8")
    assert lines_on_screen(text) <= MOST_LINES
    assert text.index(LONG[0]) < text.index("the whole answer") < text.index("KL") < text.index("Do this.")
    assert [each for each in [LONG[-1], "A detail.", "Do that.", "A method."] if each in text or each not in page] == []


def test_no_caution_is_ever_cut(run_of):
    canary = {"name": "rounds", "format": "fp16", "passed": False, "got": 1, "expected": 2}
    text = printed(run_of(["Fine."], {"canaries": [canary], "execution": {"fp8": "emulated"}}, cautions=LONG))
    assert all(each in text for each in ["Fine.", *LONG, "failed these checks: rounds (fp16)", "Emulated: fp8."])


def test_a_log_is_told_the_share_done_and_what_is_under_way(monkeypatch, capsys):
    is_ready, is_written = threading.Event(), threading.Event()
    steps = iter([lambda: is_ready.wait() and 0, is_written.set])  # one line at once, and then no other
    monkeypatch.setattr(watching, "pause_after", lambda seconds: next(steps)())
    with watching.watched("trial") as advance:
        advance(0.25)
        announce("scoring tensors")
        is_ready.set()
        is_written.wait()
    out, err = capsys.readouterr()
    assert not out and re.fullmatch(r"trial: 0:00:\d\d elapsed, 25% done, scoring tensors\n", err)


def test_an_hour_is_no_flood():
    times = [pause_after(0)]
    while times[-1] < 3600:
        times.append(times[-1] + pause_after(times[-1]))
    assert times[0] == 10 and 15 < len(times) < 35
