import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "results" / "analysis.ipynb"


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.slow
def test_it_runs_in_a_kernel_and_answers_every_question(samples, monkeypatch):
    others = ["activation_audit", "find_policy", "grad_underflow", "train", "format_ladder", "accumulation"]
    studies = {study: samples.of(study) for study in ["kl_vs_fp32", "find_mix", "engine_mismatch", *others]}
    for study, tables in studies.items():
        samples.store(tables, study, findings=[f"What {study} found."])
    monkeypatch.delenv("PRECISION_LAB_RESULTS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(samples.out)}}).execute()
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    assert all(f"What {study} found." in printed for study in studies)
    assert "precision_lab run exp=" not in printed and pictures(notebook) == 14


@pytest.mark.heavy
def test_it_opens_with_the_runs_at_hand_and_ends_with_the_commands_for_the_rest(samples, monkeypatch, capsys):
    samples.store(samples.of("train"), "train", findings=["What train found."])
    monkeypatch.setenv("PRECISION_LAB_RESULTS", str(samples.out))
    monkeypatch.setattr("pandas.set_option", lambda *args: None)  # they would outlast this test
    exec("\n".join(cell.source for cell in nbformat.read(NOTEBOOK, as_version=4).cells if cell.cell_type == "code"), {})
    opening, *commands = capsys.readouterr().out.split("python -m precision_lab run exp=")
    assert opening.strip().startswith("Does it matter in training?") and "What train found." in opening
    assert len(commands) == 8


def test_it_is_stored_with_its_pictures_and_with_no_error_or_warning():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert pictures(notebook) >= 4
    assert not [out for out in outputs(notebook) if out.output_type == "error" or out.get("name") == "stderr"]
