"""How to train, apart from the regime. These are the one set of defaults, and keys of the training studies."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import AfterValidator, Field

from precision_lab.errors import InputError, unknown
from precision_lab.records import Count, Lowered, Record

DEFAULT_OPTIMIZER = "adamw"
_OPTIMIZERS = (DEFAULT_OPTIMIZER, "sgd", "muon", "adafactor", "lion")


def _read_optimizer(spec: str) -> str:
    if ":" in spec:
        return spec
    if (name := spec.strip().lower()) not in _OPTIMIZERS:
        raise unknown("optimizer", spec, [*_OPTIMIZERS, "my_module:factory"])
    return name


class Hyperparameters(Record):
    clip_norm: Annotated[float, Field(gt=0)] | None = Field(
        default=1.0, description="The limit on the global norm of the unscaled gradients; null for none"
    )
    weight_decay: float = Field(
        default=0.01, ge=0, description="Decoupled, and for parameters of two or more axes only"
    )
    eps: float = Field(default=1e-8, gt=0, description="Adam's epsilon")
    beta2: float = Field(default=0.999, ge=0, lt=1, description="The decay of Adam's second moment")
    beta1: float = Field(default=0.9, ge=0, lt=1, description="The decay of Adam's first moment, or SGD's momentum")
    optimizer: Annotated[str, AfterValidator(_read_optimizer)] = Field(
        default=DEFAULT_OPTIMIZER,
        description="adamw, sgd, muon (with AdamW for all but hidden matrices), adafactor, lion, or my_module:factory, "
        "which is given the schedule and returns an Optax transformation",
    )
    warmup: float = Field(
        default=0.1, ge=0, lt=1, description="The share of the steps over which the learning rate rises"
    )
    schedule: Annotated[Literal["cosine", "linear", "constant"], Lowered] = Field(
        default="cosine", description="After the warmup: cosine or linear, down to a tenth of the peak, or constant"
    )
    learning_rate: float = Field(default=5e-3, gt=0, description="The peak learning rate")
    microbatches: Count = Field(
        default=1, description="The parts into which a batch is cut, to accumulate their gradients"
    )
    batch_size: Count = Field(default=16, description="Windows, or a task's examples, in a step")
    steps: Count = Field(default=150, description="Steps for each regime and seed, skipped ones included")

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.microbatches

    @pydantic.model_validator(mode="after")
    def _cuts_evenly(self) -> Self:
        if self.batch_size % self.microbatches:
            raise InputError(f"batch_size={self.batch_size} must be a multiple of microbatches={self.microbatches}.")
        return self
