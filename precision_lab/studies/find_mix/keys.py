from typing import Annotated, Self

from pydantic import Field, model_validator

from precision_lab.errors import InputError
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.studies.keys import Candidates, Location, PlannedConfig, Size, TextConfig, check_row_names

MIX = "mix"  # its row


class Config(TextConfig, PlannedConfig):
    candidates: Annotated[
        Candidates, Field(description="Two or more quantised copies of the model: .gguf files, folders or hub names")
    ] = ()
    max_size: Size | None = Field(None, description="The most that the weights may take, as in 105MB, 4.5GB or 4GiB")
    verify_text: Location = Field("bundled:long", description="Text that the choice does not see")

    def regimes_used(self) -> tuple[Regime, ...]:
        return (get_regime("fp32"),)

    @model_validator(mode="after")
    def _has_plain_files(self) -> Self:
        check_row_names(self.candidates, taken=["fp32", MIX])
        for candidate in self.candidates:
            if candidate.runs_in != get_regime("fp32"):
                raise InputError(f"find_mix chooses among weights alone. Give {candidate.label} no regime or kv_cache.")
        return self
