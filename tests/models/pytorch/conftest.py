import importlib

import pytest


@pytest.fixture
def torch():
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def modules(torch):
    return importlib.import_module("tests.models.pytorch.torch_modules")
