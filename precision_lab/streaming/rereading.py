"""Decoding for a model whose blocks take no KV cache: each new token costs a pass over all that came before it."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.data.windows import Batch, Window, pad
from precision_lab.models.staged import StagedModel
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.streaming.continuing import Continuing, Emitted, Sampling, choose
from precision_lab.streaming.memory import check_evaluation
from precision_lab.streaming.plan import even_slices, plan_for
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.residence import placed
from precision_lab.streaming.stages import run_stages
from precision_lab.transforms.autocast import widest_dtype


class Rereading(Continuing):
    """Every pass is padded to the longest that a text can grow, so the model is exported and compiled once.

    Memory is one block, as in any other pass.
    """

    def __init__(
        self,
        model: StagedModel,
        programs: Programs,
        prompts: Sequence[Window],
        new_tokens: int,
        end_tokens: Collection[int] = (),
        most_rows: int = 1,
    ) -> None:
        super().__init__(programs, prompts, new_tokens, end_tokens)
        check_evaluation(model, programs, [get_regime("fp32")], [pad(prompts, [0], most_rows, self._slots)])
        self._model = placed(model, programs.backend)
        self._plan = plan_for(model, self._slots, programs.backend)

    def _decode(self, regime: Regime, numbers: Sequence[int], given: np.ndarray, sampling: Sampling | None) -> Emitted:
        rows = given.shape[1]
        texts = [self._prompts[numbers[row if row < len(numbers) else 0]].tokens for row in range(rows)]
        dtype = widest_dtype(regime)
        next_token = self._programs.compile(("next token", dtype), functools.partial(_next_token, dtype), regime)
        steps: list[Emitted] = []
        is_open = np.ones(rows, bool)
        while len(steps) < self._new_tokens and is_open.any():
            batch = pad([Window(0, text) for text in texts], range(rows), rows, self._slots)
            steps.append(next_token(self._logits(regime, batch), given[len(steps)], sampling, np.int32(len(steps))))
            tokens = np.asarray(steps[-1].tokens)
            is_open &= ~np.isin(tokens, self._ends)
            texts = [np.concatenate([text, [max(token, 0)]]) for text, token in zip(texts, tokens, strict=True)]
        steps += [steps[-1]] * (self._new_tokens - len(steps))  # every row has ended, so these only fill the shape
        return self._programs.compile("all steps", _stacked, regime)(steps)

    def _logits(self, regime: Regime, batch: Batch) -> list[jax.Array]:
        """After each row's last token, by slice of the vocabulary."""
        model, programs, head = self._model, self._programs, self._model.head.weight
        *_, (_, streams) = run_stages(model, programs, [regime], [batch], self._plan)
        hidden = programs.compile("last rows", _last_rows, regime)(streams[regime][0].hidden, batch.positions)
        put, run = programs.backend.partitioner.put_weights, programs.head(regime)
        slices = even_slices(head.shape[0], self._plan.head_tokens)
        return [run(hidden, put(model.read(head, tokens))) for tokens in slices]


def _last_rows(hidden: jax.Array, positions: jax.Array) -> jax.Array:
    return hidden[jnp.arange(len(hidden)), positions.max(1)]


def _next_token(
    dtype: np.dtype, by_slice: Sequence[jax.Array], given: jax.Array, sampling: Sampling | None, step: Any
) -> Emitted:
    return choose(jnp.concatenate(by_slice, -1, dtype), given, sampling, step)


def _stacked(steps: Sequence[Emitted]) -> Emitted:
    return jax.tree.map(lambda *each: jnp.stack(each), *steps)
