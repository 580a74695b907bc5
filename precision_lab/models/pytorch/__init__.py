"""The bridge: a PyTorch module as a pure JAX function. PyTorch is imported only once there is a module to export."""

import importlib.util
import sys
from typing import Any

from precision_lab.errors import InputError


def is_module(x: Any) -> bool:
    """Whoever holds a PyTorch module has imported PyTorch, so this need not."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.nn.Module)


def is_tensor(x: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.Tensor)


def require_torch(what: str) -> None:
    if not importlib.util.find_spec("torch"):
        raise InputError(f'{what} needs PyTorch. Install the extra `torch`: pip install "precision-lab[torch]".')
