"""The faster forms of a matrix product that a run takes on its device."""

from dataclasses import dataclass

import jax

PRODUCT_PRIMITIVES = ("conv_general_dilated", "dot_general", "ragged_dot_general")

# Whether what is being traced hands FP8 operands to the device. It is a part of jit's cache key.
NATIVE_FP8 = jax.make_user_context(default_value=False)


@dataclass(frozen=True)
class Products:
    three_pass: bool = False
    three_pass_run: int | None = None  # the most terms that the device adds at a time, where it must be held to that
    native_fp8: bool = False
