"""Mamba's scan as one operation. Transformers spells it as a Python loop, which would be exported token by token."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_FUNCTION = "mamba_selective_scan"

torch.library.define("precision_lab::scan", "(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C) -> Tensor")
torch.library.register_fake("precision_lab::scan", lambda x, *others: x.new_empty(x.shape))


@contextlib.contextmanager
def as_one_operation(module: Any) -> Iterator[None]:
    """For export alone. The reference runs Transformers' own loop, and so checks this one."""
    files = {sys.modules[type(part).__module__] for part in module.modules()}
    with contextlib.ExitStack() as stack:
        for file in files:
            if _FUNCTION in vars(file):
                stack.enter_context(mock.patch.object(file, _FUNCTION, _selective_scan))
        yield


def _selective_scan(
    x: Any,
    dt: Any,
    *matrices: Any,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    delta_softplus: bool = False,
    **choices_of_kernel: Any,
) -> torch.Tensor:
    steps = dt if delta_bias is None else dt + delta_bias[:, None]
    y = torch.ops.precision_lab.scan(x, torch.nn.functional.softplus(steps) if delta_softplus else steps, *matrices)
    y = y if D is None else y + x * D[:, None]
    return y if z is None else y * torch.nn.functional.silu(z)
