from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, PlainSerializer, PlainValidator

from precision_lab.analysis.budgets import LOSS_TOLERANCE
from precision_lab.data.sizes import TRAINING_WINDOW_TOKENS
from precision_lab.errors import InputError
from precision_lab.records import Count, Lowered
from precision_lab.studies.keys import Distinct, ListOf, Location, RegimesConfig, SpreadConfig, TextKeys, check_heads
from precision_lab.training.hyperparameters import Hyperparameters

Seed = Annotated[int, Field(ge=0, lt=2**31)]

_TEXT_KEYS = ("text", "text_field", "encoding", "seq_len", "max_tokens", "eval_tokens")
_LANGUAGE_KEYS = (*_TEXT_KEYS, "tokenizer", "vocabulary", "width", "layers", "heads")


OBJECT = "<an object>"  # what a run stores of a task that has no import path


def _read_task(task: Any) -> Any:
    if task == OBJECT:
        raise InputError("This run was given its task as an object. Run it from Python again, or name its import path.")
    if isinstance(task, str) and not all(part.isidentifier() for part in task.replace(":", ".", 1).split(".")):
        raise InputError(f"task={task} is no import path. Write it as package.module:name.")
    return task


def name_task(task: Any) -> str | None:
    return task if isinstance(task, str | None) else OBJECT


class TrainingConfig(TextKeys, Hyperparameters, RegimesConfig, SpreadConfig):
    tolerance: float = Field(
        LOSS_TOLERANCE, ge=0, lt=1, description="A difference under this share of fp32's held-out loss is negligible"
    )
    fail_on: Annotated[Literal["unknown", "worse", "failed"] | None, Lowered] = Field(
        None,
        description="unknown, worse (beyond the tolerance) or failed: exit with status 1 from that verdict on",
    )
    stats_every: Count | None = Field(
        50, description="Underflow and erased updates are measured at step 1 and at each multiple; null for never"
    )
    checkpoint_every: Count = Field(100, description="Steps between checkpoints; the last step always has one")
    seeds: Annotated[ListOf[Seed], Distinct] = Field(
        (0, 1, 2), description="A seed fixes the initial weights and the batches, for every regime alike"
    )
    store_tokens: bool = Field(
        True, description="Either way the tables hold no text; an exported model has a tokenizer"
    )
    eval_tokens: Count = Field(8192, description="A tenth of the windows is held out, up to about this many tokens")
    text: Location = Field(
        "bundled:pydoc", description="A text, CSV, TSV, JSON or Parquet file, or a folder; by default Python's manual"
    )


class Config(TrainingConfig):
    seq_len: Annotated[Count, Field(ge=2)] = Field(TRAINING_WINDOW_TOKENS, description="Tokens in a window")
    heads: Count = Field(2, description="Attention heads")
    layers: Count = Field(2, description="Transformer blocks")
    width: Count = Field(64, description="The size of the residual stream; the MLP has three times that")
    vocabulary: Annotated[Count, Field(ge=256)] = Field(
        2048, description="The most tokens that the trained BPE may have"
    )
    tokenizer: Location | None = Field(
        None, description="A Hugging Face name, a folder or a tokenizer.json; by default a BPE is trained on the text"
    )
    task: Annotated[Any, PlainValidator(_read_task), PlainSerializer(name_task)] = Field(
        None, description="package.module:name of a precision_lab.Task, to train in place of the language model"
    )

    @pydantic.model_validator(mode="after")
    def _ignores_nothing(self) -> Self:
        changed = self.changed(_LANGUAGE_KEYS)
        if self.task and changed:
            raise InputError(f"{changed[0]} is for the language model, and task= brings its own. Leave one out.")
        if self.tokenizer and "vocabulary" in changed:
            raise InputError("A named tokenizer has its own vocabulary. Leave that key out, or set tokenizer=null.")
        check_heads(self.width, self.heads)
        return self
