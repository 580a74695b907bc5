from typing import Annotated

from pydantic import BeforeValidator, Field

from precision_lab.analysis.budgets import LOSS_SCALES, MAX_LOST
from precision_lab.data.sizes import BATCH_TOKENS
from precision_lab.numerics.formats import BF16, FP16, FP32
from precision_lab.numerics.rules import AnyFormat
from precision_lab.records import Count, refuse_grouped_power
from precision_lab.studies.keys import Distinct, ListOf, ModelOnTextConfig, SpreadConfig

Scale = Annotated[float, Field(ge=FP32.smallest_normal, le=FP32.max), BeforeValidator(refuse_grouped_power)]


class Config(ModelOnTextConfig, SpreadConfig):
    batch_tokens: Count = Field(
        BATCH_TOKENS, description="Tokens in one backward pass, or else one window. mesh.data splits its windows"
    )
    formats: Annotated[ListOf[AnyFormat], Distinct] = Field(
        (FP16, BF16), description="The formats for which underflow is predicted from the FP32 gradients"
    )
    loss_scales: Annotated[ListOf[Scale], Distinct] = Field(
        LOSS_SCALES, description="Each is predicted for every format, and tried in every regime"
    )
    max_lost: float = Field(
        MAX_LOST,
        ge=0,
        lt=1,
        description="The share of a scope's summed |gradient| that a usable scale may send to zero",
    )
