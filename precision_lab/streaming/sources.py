"""The seam for logits, wherever they come from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from precision_lab.data.rollouts import Rollout
from precision_lab.data.windows import Batch

# For a slice of the vocabulary: its logits [positions, tokens], for one chunk of positions after another.
# Several threads may ask for slices at once.
LogitsBySlice = Callable[[slice], Iterator[Any]]


class VocabularySource(Protocol):
    """It has a logit for every token."""

    @property
    def name(self) -> str: ...

    @property
    def vocabulary(self) -> int: ...

    def logits(self, batches: Sequence[Batch], chunks: Sequence[np.ndarray]) -> LogitsBySlice:
        """Each of `chunks` indexes the scored positions of `batches`, as `scored_rows` orders them."""


@runtime_checkable
class TargetSource(Protocol):
    """It knows only how likely it found the tokens that came next, as a server does."""

    @property
    def name(self) -> str: ...

    def logprobs(self, batches: Sequence[Batch]) -> np.ndarray:
        """In nats, of the target at each scored position of `batches`, as `scored_rows` orders them."""


LogitSource = VocabularySource | TargetSource


@dataclass(frozen=True)
class Reported:
    """What an engine said of its own tokens. The windows must be those of `rollouts`, in order."""

    name: str
    rollouts: Sequence[Rollout]

    def logprobs(self, batches: Sequence[Batch]) -> np.ndarray:
        chosen = (self.rollouts[number] for batch in batches for number in batch.windows)
        # Nothing follows the last token.
        return np.concatenate([np.append(each.logprobs, [np.nan]) for each in chosen])


def scored_rows(arrays: Sequence[Any], batches: Sequence[Batch]) -> np.ndarray:
    """From an array [batch, time, …] for each of `batches`, a row for each scored position."""
    return np.concatenate([np.asarray(x)[batch.is_scored] for x, batch in zip(arrays, batches, strict=True)])
