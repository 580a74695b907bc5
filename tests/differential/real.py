"""What a program really does in 16 bits. Nothing here uses precision_lab."""

import copy
import importlib
import math

import jax
import numpy as np

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def real_error(program, module):
    """The worst output's relative error from FP32: NaN if one is not finite, and None if FP32 is no reference."""
    wide, narrow = (outputs(program, module, format) for format in ("fp32", program.format))
    if not are_finite(wide) or not all(each.any() for each in wide):
        return None
    if not are_finite(narrow):
        return math.nan
    return max(float(np.linalg.norm(y - y32) / np.linalg.norm(y32)) for y, y32 in zip(narrow, wide, strict=True))


def are_finite(arrays):
    return all(np.isfinite(each).all() for each in arrays)


def outputs(program, module, format, loss_scale=1.0):
    """Its results in FP64: the output, or the gradients if it runs backward. Only PyTorch's take a `loss_scale`."""
    if program.framework == "torch":
        return _in_pytorch(program, module, format, loss_scale)
    return _in_jax(module.gradient if program.backward else module.model, module.arguments, format)


def _in_jax(function, arguments, format):
    narrow = jax.tree.map(lambda x: x.astype(_DTYPES[format]) if x.dtype == "float32" else x, arguments)
    with jax.disable_jit():  # one operation at a time, so that XLA can skip no rounding
        return [np.asarray(each).astype(float) for each in jax.tree.leaves(function(*narrow))]


def _in_pytorch(program, module, format, loss_scale):
    torch = importlib.import_module("torch")
    dtype = getattr(torch, _DTYPES[format])
    stored = torch.float32 if program.autocast else dtype
    net = copy.deepcopy(module.objective if program.backward else module.model).to(stored)
    x, *others = module.arguments
    try:
        with torch.autocast("cpu", dtype, enabled=program.autocast and format != "fp32"):
            result = net(x.to(stored), *others)
    except RuntimeError as error:
        if "without overflow" not in str(error):
            raise
        return [np.array(math.nan)]  # PyTorch refuses a constant that the dtype cannot hold
    results = torch.autograd.grad(loss_scale * result, list(net.parameters())) if program.backward else [result]
    return [each.detach().double().numpy() for each in results]
