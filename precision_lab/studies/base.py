"""What a study is given and what it hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from precision_lab.devices.compiler import Backend
from precision_lab.runs.findings import Finding, Kind
from precision_lab.runs.store import RunFolder
from precision_lab.streaming.threads import Progress


@dataclass(frozen=True)
class Context:
    backend: Backend
    folder: RunFolder
    progress: Progress  # its shares sum to 1


@dataclass(frozen=True)
class Outcome:
    """Its sentences are strings, or `Finding`s where they have code or a row. `Kind` says where each is shown."""

    tables: Mapping[str, pd.DataFrame]  # `summary` among them
    display: pd.DataFrame  # every headline figure as text, for the report; its index is the first column
    answer: Sequence[str]  # a few short sentences, the most important first
    identity: Mapping[str, Any] = field(default_factory=dict)  # of the model and the text, for the manifest
    gate_tripped: bool = False  # a `fail_on` gate, which makes the command exit with 1
    cautions: Sequence[str] = ()
    details: Sequence[str] = ()
    next_steps: Sequence[str] = ()
    notes: Sequence[str] = ()
    brief: pd.DataFrame | None = None  # the sorted table for a terminal of 80 columns; by default `display`
    trains: bool = False  # whether optimizers and loss scales have any part in it

    @property
    def findings(self) -> list[Finding]:
        by_kind = {
            Kind.ANSWER: self.answer,
            Kind.CAUTION: self.cautions,
            Kind.DETAIL: self.details,
            Kind.NEXT: self.next_steps,
            Kind.NOTE: self.notes,
        }
        return [Finding.of(text, kind) for kind, texts in by_kind.items() for text in texts]


def agree_on_inputs(backend: Backend, identity: Mapping[str, Any]) -> None:
    backend.team.agree(identity, "The hosts read different models or texts. Give each the same files.")
