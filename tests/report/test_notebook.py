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
    studies = {study: samples.of(study) for study in ["kl_vs_fp32", "engine_mismatch", *others]}
    for study, tables in studies.items():
        samples.store(tables, study, findings=[f"What {study} found."])
    monkeypatch.delenv("PRECISION_LAB_RESULTS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(samples.out)}}).execute()
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    assert all(f"What {study} found." in printed for study in studies)
    assert "No run" not in printed and pictures(notebook) == 13


def test_with_no_runs_it_gives_the_commands_that_make_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PRECISION_LAB_RESULTS", str(tmp_path))
    monkeypatch.setattr("pandas.set_option", lambda *args: None)  # they would outlast this test
    exec("\n".join(cell.source for cell in nbformat.read(NOTEBOOK, as_version=4).cells if cell.cell_type == "code"), {})
    assert capsys.readouterr().out.count("python -m precision_lab run exp=") == 8


def test_it_is_stored_with_its_pictures_and_with_no_error_or_warning():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert pictures(notebook) >= 4
    assert not [out for out in outputs(notebook) if out.output_type == "error" or out.get("name") == "stderr"]
