"""Tiny models of each kind, by the same measures as benchmarks/pytorch_models.py takes of real ones."""

import importlib

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("quick_compilation")]


@pytest.mark.parametrize("kind", ["text_encoder", "vision_transformer", "resnet", "whisper", "unet", "lstm"])
def test_outputs_gradients_and_errors_are_pytorchs(modules, kind):
    measures = importlib.import_module("benchmarks.pytorch_models")
    model, inputs = getattr(modules, kind)()
    fn, params = measures.bridged(model, inputs)
    output, gradients = measures.distances(model, inputs, fn, params)
    assert output < 1e-5
    assert gradients < 1e-4
    for predicted, real in measures.errors(model, inputs, fn, params).values():
        assert real / 2 < predicted < real * 2
