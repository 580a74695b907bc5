from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from precision_lab.analysis.budgets import HEADROOM, KL_BUDGET
from precision_lab.errors import InputError
from precision_lab.records import Lowered
from precision_lab.runs.verdicts import AuditGate
from precision_lab.studies.keys import CacheKeys, CandidatesConfig, ModelOnTextConfig, PlannedConfig


class ComparisonConfig(ModelOnTextConfig, PlannedConfig):
    kl_budget: float = Field(
        KL_BUDGET, gt=0, description="The mean KL, in nats, up to which a row is safe; 0.01 is about 1% of perplexity"
    )
    headroom: float = Field(HEADROOM, ge=1, description="A value within this factor of its ceiling is tight")
    fail_on: Annotated[AuditGate | None, Lowered] = Field(
        None, description="tight, degraded or broken: exit with status 1 on that verdict or a worse one"
    )


class Config(CandidatesConfig, ComparisonConfig, CacheKeys):
    view: Annotated[Literal["bits", "positions"] | None, Lowered] = Field(
        None, description="bits sets KL against each regime's bits a value, and positions follows it along the window"
    )

    @model_validator(mode="before")
    @classmethod
    def _adds_no_regime_to_candidates(cls, keys: Any) -> Any:
        return {"regimes": "fp32", **keys} if isinstance(keys, dict) and keys.get("candidates") else keys

    @model_validator(mode="after")
    def _has_bits_for_each_row(self) -> Self:
        if self.view == "bits" and self.candidates:
            raise InputError("view=bits ranks regimes. To set candidates against their sizes, use exp=kl_vs_fp32.")
        return self
