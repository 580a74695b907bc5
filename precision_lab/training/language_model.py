"""Next-token prediction as a problem to train on, from random weights or pretrained ones."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

from precision_lab.data.windows import Window, count_targets, in_groups, longest_source, pad
from precision_lab.devices.compiler import Backend
from precision_lab.devices.mesh import Partitioner
from precision_lab.gradients.staged import StagedBackward
from precision_lab.models.flax.export import export
from precision_lab.models.next_token import next_token_loss
from precision_lab.models.staged import Architecture, Weights, opening_stream, weights_of
from precision_lab.training.batches import Batches, Examples, shuffled
from precision_lab.training.layers import hidden_in_model
from precision_lab.training.scanned import ScannedModel
from precision_lab.training.tasks import Problem, RunInRegime

INITIAL_DEVIATION = 0.02

# Without this, Transformers would rebuild the tokenizer as the model's family usually has it.
_TOKENIZER_CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast"}


def random_weights(model: Architecture, seed: int) -> Weights:
    """Normal matrices and unit norms. NumPy draws them, so that they depend on neither the device nor JAX's version."""
    rng = np.random.default_rng([seed, 0])
    return {
        path: INITIAL_DEVIATION * rng.standard_normal(x.shape, np.float32)
        if len(x.shape) > 1
        else np.ones(x.shape, np.float32)
        for path, x in sorted(weights_of(model).items())
    }


def exporter(
    raw_config: Mapping[str, Any], tokenizer: Tokenizer, files: Mapping[str, bytes] | None = None
) -> Callable[[Path, Weights], None]:
    """`files` are the original checkpoint's own, which go into each export as they are."""

    def write(folder: Path, weights: Weights) -> None:
        readable = {path: x.astype(np.float32) if x.dtype == np.float64 else x for path, x in weights.items()}
        export(folder, raw_config, readable, tokenizer)
        (folder / "tokenizer_config.json").write_text(json.dumps(_TOKENIZER_CONFIG, indent=2) + "\n")
        for name, content in (files or {}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    return write


def language_problem(
    model: Architecture,
    weights: Callable[[int], Weights],
    train: Sequence[Window],
    held_out: Sequence[Window],
    *,
    backend: Backend,
    rows: int,
    identity: Mapping[str, Any],
    export: Callable[[Path, Weights], None],
) -> Problem:
    """`weights` gives a seed's initial weights. Evaluation reads `rows` windows at a time."""
    windows = [*train, *held_out]
    widths = max(len(window.tokens) for window in windows), longest_source(windows)
    groups = in_groups(range(len(held_out)), rows)

    def examples(windows: Sequence[Window], numbers: Sequence[int], rows: int) -> Examples:
        batch = pad(windows, numbers, rows, *widths)
        return opening_stream(batch), batch.targets

    batches = [examples(held_out, group, len(groups[0])) for group in groups]
    scanned = ScannedModel(model, backend)

    draw_numbers = shuffled((np.arange(len(train)), None))

    def draw(seed: int, position: int, size: int) -> Examples:
        """Padded only now, or one long conversation would set the size of every other in memory."""
        numbers, _ = draw_numbers(seed, position, size)
        return examples([train[number] for number in numbers], range(size), size)

    def evaluate(run: RunInRegime, params: Weights, state: Any) -> dict[str, float]:
        losses = jax.device_get([run(scanned.objective, params, state, *batch)[0] for batch in batches])
        tokens = [count_targets(targets) for _, targets in batches]
        return {"loss": float(np.average(list(map(float, losses)), weights=tokens))}

    return Problem(
        start=lambda seed: (weights(seed), {}),
        objective=scanned.objective,
        plain_objective=lambda params, state, *batch: (next_token_loss(model, params, *batch), state),
        sites=scanned.sites,
        evaluate=evaluate,
        count=count_targets,
        batches=Batches(draw),
        identity=identity,
        export=export,
        stacks=scanned.stacks,
        hidden_matrices=lambda: hidden_in_model(model),
        staged_backward=StagedBackward(model, replace(backend, partitioner=Partitioner())),  # on one device
    )
