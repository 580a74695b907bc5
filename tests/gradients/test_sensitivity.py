"""The scores of one backward pass, held against really changing each weight."""

import functools
import importlib

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import precision_lab as pl
from precision_lab.data.windows import LONG_WINDOW, Window, make_batches
from precision_lab.devices.compiler import get_backend
from precision_lab.gradients.fisher import Moments, Pulled
from precision_lab.gradients.sensitivity import Change, _short_pieces, score_weights
from precision_lab.models.loader import open_checkpoint
from precision_lab.models.staged import forward, opening_stream, read_weights
from precision_lab.streaming.programs import Programs

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROWS, LENGTH = 8, 32


def test_the_random_gradient_has_the_fisher_matrix_for_its_covariance():
    rng, draws = np.random.default_rng(0), 20_000
    logits, change = np.float32([3, -1, 0.5, 2, 0, 4]), np.float32([0.02, -0.3, 0.1, 0.05, 0, -0.01]) / 10
    hidden, pulled, moments = np.tile(logits, (draws, 1)), Pulled.empty(draws, 6), Moments.empty(draws)

    @functools.partial(jax.jit, static_argnums=3)
    def including(pulled, moments, signs, start):
        pulled, part = pulled.including(lambda x: x[:, start : start + 3], hidden, signs)
        return pulled, moments.including(part, part.logits + change[start : start + 3])

    for start in (0, 3):
        pulled, moments = including(pulled, moments, rng.choice([-1, 1], (draws, 3)), start)
    p = softmax(np.float64(logits))
    np.testing.assert_allclose(np.cov(pulled.gradient().T), np.diag(p) - np.outer(p, p), atol=4e-3)
    assert moments.kl()[0] == pytest.approx(p @ (np.log(p) - log_softmax(np.float64(logits) + change)), rel=0.01)


class InMemory:
    def __init__(self, model, weights):
        self.stages, self.head, self.module_name, self.weights = model.stages, model.head, model.module_name, weights

    def read(self, weight, rows=slice(None)):
        return self.weights[weight.path][rows] if weight.shape else self.weights[weight.path]


class Case:
    """A model on random tokens, some of which are a prompt or padding."""

    def __init__(self, folder):
        self.model, self.rng = open_checkpoint(str(folder), (ROWS, LENGTH)), np.random.default_rng(0)
        tokens = self.rng.integers(40, size=(ROWS, 2, LENGTH), dtype=np.int32)
        has_encoder = self.model.stages[0].is_encoder
        self.windows = [
            Window(i, text[: LENGTH - i], i, source if has_encoder else None) for i, (text, source) in enumerate(tokens)
        ]
        (self.batch,) = make_batches(self.windows)
        self.weights = {path: np.asarray(x, np.float32) for path, x in read_weights(self.model).items()}
        self._logits = functools.cache(self._compiled)

    def _compiled(self, regime):
        stream = opening_stream(self.batch)
        return pl.jit(pl.autocast(lambda weights: forward(self.model, weights, stream), regime))

    def kl(self, weights, regime="fp32"):
        both = self._logits("fp32")(self.weights), self._logits(regime)(weights)
        p, q = (log_softmax(np.float64(logits)[self.batch.is_scored], -1) for logits in both)
        return (np.exp(p) * (p - q)).sum(-1).mean()

    def scores(self, change):
        (scores,) = score_weights(self.model, self.windows, [change], Programs(self.model, get_backend()))
        by_path = dict.fromkeys(self.weights, 0.0)
        for weight, score in scores.items():
            by_path[weight.path] += score
        return by_path

    def ratios_to_real_swaps(self):
        """Of each weight's score, where all are a little off. A change may reroute a token, but not both ways."""
        moved = {path: np.float32(x * (1 + 3e-4 * self.rng.normal(size=x.shape))) for path, x in self.weights.items()}
        scores = self.scores(Change(InMemory(self.model, moved)))
        real = {
            path: min(self.kl(self.weights | {path: way}) for way in (x, 2 * self.weights[path] - x))
            for path, x in moved.items()
        }
        floor = 1e-4 * max(real.values())  # below it, FP32's noise counts
        return {path: scores[path] / kl for path, kl in real.items() if kl > floor}


def assert_close_to_real_swaps(case):
    ratios = case.ratios_to_real_swaps()
    assert len(ratios) > 0.7 * len(case.weights)
    assert 0.7 < np.median(list(ratios.values())) < 1.3
    # Attention sums the like errors that these biases give every key or value, and a score squares each by itself.
    held = {path: ratio for path, ratio in ratios.items() if not path.endswith(("k_proj.bias", "v_proj.bias"))}
    assert not {path: ratio for path, ratio in held.items() if not 0.1 < ratio < 4}


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["gpt2", "flan_t5", "mixtral"])
def test_each_weights_score_is_near_the_kl_of_changing_it_alone(family, copy_checkpoint):
    assert_close_to_real_swaps(Case(copy_checkpoint(family)))


@pytest.mark.torch
@pytest.mark.parametrize(
    "kind", ["gemma4", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("qwen3_5_moe_text", "gpt_oss"))]
)
def test_so_is_that_of_a_bridged_models(kind, tmp_path):
    assert_close_to_real_swaps(
        Case(importlib.import_module("tests.models.pytorch.current_models").write(kind, tmp_path))
    )


@pytest.mark.heavy
def test_a_recipes_score_is_near_the_kl_of_that_layer_alone(tiny):
    case, recipe = (
        Case(tiny),
        {"weights": {"format": "int8", "block": "row"}, "activations": {"format": "int6", "block": "row"}},
    )
    scores = case.scores(Change(case.model, pl.get_regime({"base": "fp32", "recipe": recipe})))
    alone = pl.get_regime({"base": "fp32", "rules": [{"scope": "layers.1.mlp.down", "recipe": recipe}]})
    assert scores["layers.1.mlp.down.weight"] == pytest.approx(case.kl(case.weights, alone), rel=0.35)
    assert scores["layers.1.mlp.norm.weight"] < 1e-6 * scores["layers.1.mlp.down.weight"]


def test_a_long_window_is_scored_in_pieces_that_lose_no_position():
    tokens = np.arange(3 * LONG_WINDOW + 10)
    window = Window(0, tokens, first_scored=LONG_WINDOW + 500)
    pieces = list(_short_pieces(window))
    assert [len(piece.tokens) for piece in pieces] == [LONG_WINDOW] * 2
    assert sorted(np.concatenate([piece.tokens[piece.scored] for piece in pieces])) == list(window.scored)
