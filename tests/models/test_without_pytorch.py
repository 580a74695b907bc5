"""PyTorch is an extra, which nothing else loads even where it is installed."""

import subprocess
import sys
from pathlib import Path

import pytest

import precision_lab as pl

SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
import precision_lab as pl
[getattr(pl, name) for name in pl.__all__]
print(pl.run("kl_vs_fp32", model=sys.argv[2], regimes="fp32", max_tokens=8, out=sys.argv[1]).summary.regime[0])
"""


@pytest.mark.heavy
def test_a_flax_family_runs_and_never_imports_it(tiny, tmp_path):
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    root = Path(pl.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, tiny], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["fp32"]), done.stderr


def test_without_it_the_refusal_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(pl.InputError, match=r"precision-lab\[torch\]"):
        pl.from_torch(object())
