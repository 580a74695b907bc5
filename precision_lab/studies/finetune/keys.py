from typing import Annotated

from pydantic import Field

from precision_lab.data.sizes import TRAINING_WINDOW_TOKENS
from precision_lab.records import Count
from precision_lab.studies.keys import Location
from precision_lab.studies.train.keys import TrainingConfig


class Config(TrainingConfig):
    model: Location = Field(description="A Hugging Face name, name@revision, or a local folder")
    seq_len: Annotated[Count, Field(ge=2)] | None = Field(
        None,
        description=f"Tokens in a window. By default a text is cut into windows of {TRAINING_WINDOW_TOKENS} and a "
        "conversation is read whole, each up to the model's limit",
    )
