"""Which expression in a model's source calls PyTorch. That is the same whether the model is traced or really run."""

import functools
import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from precision_lab.transforms.sources import is_callers

_TORCH = Path(torch.__file__).parent
_PLUMBING = tuple(str(_TORCH / name) for name in ("overrides.py", "_tensor.py", "functional.py", "nn/functional.py"))


class Intercepting(torch.overrides.TorchFunctionMode):
    """Hands each call of a PyTorch function to `handler(call_site, function, args, kwargs)`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: Any = inspect.currentframe()
        while (frame := frame.f_back).f_code.co_filename in _PLUMBING:
            pass
        return self.handler(_position(frame.f_code, frame.f_lasti), function, args, kwargs or {})


def annotating(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, so that each node that is exported from it knows its `call_site` and its `line`."""

    def annotate(call_site: str, function: Any, args: Any, kwargs: Any) -> Any:
        with torch.fx.traceback.annotate({"call_site": call_site, "line": _callers_line(inspect.currentframe())}):
            return function(*args, **kwargs)

    def annotated(*args: Any, **kwargs: Any) -> Any:
        with torch.fx.traceback.preserve_node_meta(), Intercepting(annotate):
            return call(*args, **kwargs)

    return annotated


def _callers_line(frame: Any) -> str:
    """The innermost line of the caller's own code within an annotated call, as `path:number`, if there is one."""
    while frame and frame.f_code.co_qualname != "annotating.<locals>.annotated":
        if is_callers(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@functools.cache
def _position(code: CodeType, offset: int) -> str:
    """Lines are counted from the function's first, so that a pickled module survives a move of its source."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return f"{code.co_qualname}:{(first or 0) - code.co_firstlineno}:{start}-{(last or 0) - code.co_firstlineno}:{end}"
