"""What is at fault, and the trials that bear it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from precision_lab.analysis.verdicts import first_fault
from precision_lab.numerics.rules import Rule
from precision_lab.transforms.widening import Place

# What an operation does wrong, beside the fates of an overflow.
UNDERFLOW, ROUNDING, NARROWED = "underflow", "rounding", "constant"
# Faults of no operation.
ARGUMENTS, LOGIC = "arguments", "logic"
# Those of a train step: its loss scale, its optimizer's epsilon, and what becomes of its state and weights as stored.
LOSS_SCALE, EPSILON = "loss_scale", "epsilon"
NO_DECAY, STALLED, STORED_STATE = "no_decay", "stalled", "state"
ERASED, STORED_WEIGHTS = "erased", "weights"


@dataclass(frozen=True)
class Trial:
    """A regime, run with `parts` in FP32."""

    parts: Sequence[Rule]
    left: float  # the error, which is NaN if an output is not finite
    cures: bool  # it removed the fault, or most of the error


@dataclass(frozen=True)
class Cause:
    """Unless it `is_confirmed`, it is only where the probes first saw an overflow, or where FP32 helps most."""

    kind: str
    scope: str | None = None
    op: str | None = None
    line: str | None = None
    phase: str | None = None
    iteration: int | None = None
    left: float = math.nan  # the error once it is widened
    is_confirmed: bool = False
    is_latent: bool = False  # it happens on the way forward, and does its harm in a derivative
    is_beyond_rules: bool = False  # it lies in how the caller's own step or optimizer stores what it carries
    accomplices: Sequence[Place] = ()  # the first operations of other lines that had to be widened with it
    table: Any = None  # the array that lost its digits before tracing, in full
    buffer: str | None = None  # its name in a module
    alone: Trial | None = None  # where parts were tried: its own, in every layer unless one layer is enough
    together: Trial | None = None  # with all else that overflows, where there is more and `alone` is over the budget

    @classmethod
    def seen(cls, row: pd.Series) -> "Cause":
        return cls(row.overflow, row.scope, row.op, row.line or None, row.phase)

    def columns(self) -> dict[str, Any]:
        return {
            "first_scope": self.scope,
            "first_op": self.op,
            "first_line": self.line,
            "first_phase": self.phase,
            "first_iteration": self.iteration,
            "cause": self.kind or None,
            "kl_if_promoted": self.left,
        }


NO_CAUSE = Cause("")


class Diagnosis(NamedTuple):
    cause: Cause
    operations: pd.DataFrame  # of the run in which it was sought, which may be the witness's


def first_overflow(error: float, operations: pd.DataFrame) -> Cause:
    """What the probes suggest, before any trial."""
    row = first_fault(error, operations)
    return NO_CAUSE if row is None else Cause.seen(row)
