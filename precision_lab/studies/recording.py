"""What a stored run records: the conditions under which it was made, and its outcome."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from precision_lab import __version__
from precision_lab.data.omissions import describe_omissions
from precision_lab.devices.compiler import Backend
from precision_lab.errors import DiskFault
from precision_lab.models.checkpoint import about_tower
from precision_lab.models.stored.adapters import about_adapter
from precision_lab.numerics.regime import Regime
from precision_lab.report.differences import TEXTS
from precision_lab.report.page import render_or_excuse
from precision_lab.report.quoting import stores_quotes
from precision_lab.runs.results import Run
from precision_lab.runs.store import RunFolder
from precision_lab.studies.base import Outcome
from precision_lab.studies.commands import with_regime_files
from precision_lab.studies.experiments import charts_of

_PACKAGES = ("jax", "jaxlib", "flax", "numpy", "ml_dtypes", "pandas", "tokenizers")


def conditions(regimes: Sequence[Regime], backend: Backend, other_packages: Sequence[str] = ()) -> dict[str, Any]:
    """It runs the canaries, and raises if the device cannot honour `regimes`."""
    return {
        "versions": {"precision_lab": __version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in (*_PACKAGES, *other_packages)},
        **backend.certify({fmt for regime in regimes for fmt in regime.formats}),
        "regimes": [regime.to_dict() for regime in regimes],
        "execution": {regime.name: "emulated" if backend.emulates(regime) else "native" for regime in regimes},
    }


def store(outcome: Outcome, folder: RunFolder, regime_files: Mapping[Regime, str] | None = None, **fields: Any) -> None:
    """`regime_files` are those that the user named, for the next command."""
    omissions = [sentence for key in TEXTS for sentence in describe_omissions(outcome.identity.get(key) or {})]
    about_model = _about_model(outcome.identity.get("model") or {})
    outcome = dataclasses.replace(outcome, cautions=[*outcome.cautions, *about_model, *omissions])
    try:
        steps = with_regime_files(outcome.next_steps, regime_files or {}, folder)
        findings = dataclasses.replace(outcome, next_steps=steps).findings
        quote = stores_quotes(Run(folder.path, {**folder.manifest(), **outcome.identity}))
        folder.finish(
            outcome.tables,
            lambda manifest: render_or_excuse(Run(folder.path, manifest), charts_of),
            **outcome.identity,
            display=_as_stored(outcome.display),
            brief=_as_stored(outcome.display if outcome.brief is None else outcome.brief),
            gate_tripped=outcome.gate_tripped,
            findings=[finding.to_dict(quote=quote) for finding in findings],
            trains=outcome.trains,
            **fields,
        )
    except DiskFault as error:
        error.findings = outcome.findings
        raise


def _as_stored(table: pd.DataFrame) -> dict[str, Any]:
    return {"title": table.index.name, **table.to_dict("split")}


def _about_model(identity: dict[str, Any]) -> list[str]:
    """How what was measured differs from the files that were named."""
    sentences = []
    if adapter := identity.get("adapter"):
        sentences.append(about_adapter("The model", adapter["description"]))
    if tower := identity.get("tower"):
        sentences.append(about_tower(tower))
    return sentences
