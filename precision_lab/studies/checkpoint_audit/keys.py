from typing import Annotated

from pydantic import Field

from precision_lab.numerics.formats import BF16, FP16
from precision_lab.numerics.rules import AnyFormat
from precision_lab.studies.keys import Distinct, ListOf, Location, StudyConfig


class Config(StudyConfig):
    model: Location = Field(description="A safetensors or GGUF file, a folder, or a hub name; of any architecture")
    formats: Annotated[ListOf[AnyFormat], Distinct] = Field(
        (BF16, FP16), description="The formats to which the weights would be cast, with no scaling"
    )
