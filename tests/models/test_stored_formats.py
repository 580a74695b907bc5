"""Checkpoints that their makers' libraries wrote, against the values and the KL that those libraries give."""

import functools
import hashlib
import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from scipy.special import log_softmax

import precision_lab as pl
from precision_lab.models.inventory import take_inventory
from precision_lab.models.pretrained import open_pretrained
from precision_lab.models.shipped import as_shipped, describe_shipped
from precision_lab.models.staged import Stream, count_parameters, read_weights, weights_of

pytestmark = pytest.mark.usefixtures("quick_compilation")

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = FIXTURES / "stored"
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(STORED.glob("*/expected.json"))}
TOKENS = np.random.RandomState(0).randint(256, size=(8, 128))
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

compiled = functools.cache(pl.jit)


def log_probabilities(model):
    stream = Stream(TOKENS, np.broadcast_to(np.arange(TOKENS.shape[1]), TOKENS.shape))
    weights = {path: x if x.dtype == np.int32 else x.astype(np.float32) for path, x in read_weights(model).items()}
    for stage in model.stages:
        stream = compiled(stage.apply)(stage.pick(weights), stream)
    return log_softmax(np.float64(stream.hidden) @ weights[model.head.weight.path].T, axis=-1)


@functools.cache
def of_original(name):
    return log_probabilities(open_pretrained(str(FIXTURES / name)))


def kl(model, original):
    p = of_original(original)
    return (np.exp(p) * (p - log_probabilities(model))).sum(-1).mean()


@pytest.mark.parametrize("name", EXPECTED)
def test_weights_decode_to_their_makers_values(name):
    inventory = take_inventory(str(STORED / name))
    decoded = {key.removesuffix(".weight"): tensor for key, tensor in inventory.tensors.items() if tensor.is_decoded}
    assert decoded.keys() == EXPECTED[name]["weights"].keys()
    for key, (dtype, digest) in EXPECTED[name]["weights"].items():
        tensor, values = decoded[key], decoded[key].read()
        rounded = values.astype(DTYPES[dtype]).astype(np.float32) + 0  # the makers' own result has that dtype
        assert hashlib.sha256(rounded.tobytes()).hexdigest().startswith(digest), key
        assert (values.dtype, values.shape) == (np.float32, tensor.shape)
        for start, stop in [(0, 0), (1, 2), (2, len(values) - 1), (len(values) - 1, len(values))]:
            np.testing.assert_array_equal(tensor.read(start, stop), values[start:stop], strict=True)


@pytest.mark.parametrize("name", [name for name in EXPECTED if EXPECTED[name]["kl"]])
def test_the_kl_is_the_makers_with_activations_and_cache(name):
    model = as_shipped(open_pretrained(str(STORED / name)))
    print(name, kl(model, EXPECTED[name]["original"]) / EXPECTED[name]["kl"] - 1, describe_shipped(open_pretrained(str(STORED / name))))
    assert kl(model, EXPECTED[name]["original"]) == pytest.approx(EXPECTED[name]["kl"], rel=0.01)
