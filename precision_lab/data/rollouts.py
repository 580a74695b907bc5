"""What an engine generated: a prompt, the tokens that it sampled, and the log-probability that it gave each."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from precision_lab.data.windows import Window

NOT_GIVEN = -np.inf  # in place of a log-probability. No token that was sampled has it


@dataclass(frozen=True)
class Rollout:
    prompt: np.ndarray
    tokens: np.ndarray
    logprobs: np.ndarray  # in nats, and float64
    is_confirmed: bool = False  # the engine is known to have read this very prompt, and to share the tokenizer
    cut_tokens: int = 0  # those that followed, and cannot be scored since the engine did not say what one of them was

    def to_json(self) -> str:
        logprobs = [None if value == NOT_GIVEN else value for value in self.logprobs.tolist()]
        row = {"prompt_token_ids": self.prompt.tolist(), "token_ids": self.tokens.tolist(), "logprobs": logprobs}
        return json.dumps(row)


def windows_of(rollouts: Sequence[Rollout]) -> list[Window]:
    """Their targets are the sampled tokens."""
    return [
        Window(number, np.concatenate([each.prompt, each.tokens]).astype(np.int32), len(each.prompt) - 1)
        for number, each in enumerate(rollouts)
    ]
