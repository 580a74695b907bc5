"""What the Python API returns: a DataFrame that knows what it shows, and can be stored as a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from precision_lab.devices.compiler import get_backend
from precision_lab.errors import GateTripped, plain
from precision_lab.numerics.regime import Regime
from precision_lab.runs.findings import Finding, as_html
from precision_lab.runs.results import Run
from precision_lab.runs.store import RunFolder
from precision_lab.studies.base import Outcome
from precision_lab.studies.recording import conditions, store
from precision_lab.yaml_files import dump_yaml


@dataclass(frozen=True)
class Study:
    """One call of the API, with all that a stored run needs."""

    name: str
    outcome: Outcome
    regimes: Sequence[Regime] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    excerpt: pd.DataFrame | None = None  # printed in place of the rows, whose telling columns pandas would elide


class Table(pd.DataFrame):
    """A DataFrame that shows its `findings` above its rows. Whatever is derived from it is a plain DataFrame."""

    _metadata = ["_study"]  # noqa: RUF012 (pandas pickles what this list names)
    _study: Study

    @classmethod
    def of(cls, study: Study, table: str = "summary", /, **attrs: Any) -> "Table":
        """Raises `GateTripped` if the study's gate did."""
        made = cls(study.outcome.tables[table].copy())
        made._study = study
        made.attrs.update(attrs)
        if study.outcome.gate_tripped:
            raise GateTripped("\n".join(made.findings))
        return made

    @property
    def findings(self) -> list[Finding]:
        """The verdicts in plain sentences, their causes, and what to call next."""
        return self._study.outcome.findings

    @property
    def trains(self) -> bool:
        """Whether optimizers and loss scales have any part in what was measured."""
        return self._study.outcome.trains

    def save(self, out: str | os.PathLike[str] = "results", *, name: str | None = None) -> Run:
        """Stores what was measured in a new folder in `out`, with a report, for `load_results`, `report` and `diff`."""
        study = self._study
        config = dump_yaml(dict(study.options))
        manifest = {"study": study.name, "from_python": True, **conditions(study.regimes, get_backend())}
        folder = RunFolder.create(os.fspath(out), name or study.name, config, manifest)
        store(study.outcome, folder)
        return Run(folder.path, folder.manifest())

    def __repr__(self) -> str:
        if (excerpt := self._study.excerpt) is None or excerpt.empty:
            rows = super().__repr__()
        else:
            rows = f"{excerpt.to_string()}\n\n[An excerpt of {len(self):,} rows x {len(self.columns)} columns]"
        return "\n".join([*map(plain, self.findings), "", rows])

    def _repr_html_(self) -> str:
        return as_html(self.findings) + (super()._repr_html_() or "")
