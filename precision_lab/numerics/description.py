"""A regime in words."""

from typing import TYPE_CHECKING, Any

from precision_lab.numerics.conversion import IEEE
from precision_lab.numerics.formats import BF16_X1, BF16_X3
from precision_lab.numerics.sites import OPTIMIZER

if TYPE_CHECKING:
    from precision_lab.numerics.regime import Regime

_TRAINING_FIELDS = ("loss_scale", "optimizer_state", "update_rounding")


def spell_out(regime: "Regime", *, native_fp8: bool | None, training: bool) -> str:
    roles = [(role, fmt) for role, fmt in regime.roles if training or role != OPTIMIZER]
    rules = "".join(f"; {rule}" for rule in regime.rules if training or rule.role != OPTIMIZER)
    if regime.widened_lines:
        rules += f"; that widens {', '.join(regime.widened_lines)}"
    if regime.as_written:
        on_a_chip = f"; {_about_accumulators(regime)}; emulated" if regime.chip else ""
        return f"the function's own dtypes and casts{rules}{on_a_chip}"
    parts = [f"{regime.param_format} parameters", f"{regime.compute_format} compute"]
    for fmt in dict.fromkeys(fmt for _, fmt in roles):
        parts.append(f"{fmt} {'/'.join(role for role, given in roles if given == fmt)}")
    if "positions" not in dict(regime.roles) and regime.exact_format != regime.compute_format:
        parts.append(f"{regime.exact_format} positions")
    parts += [_about_accumulators(regime), f"{regime.output_format} outputs"]
    parts += [f"{regime.recipe} linear layers but the head"] if regime.recipe else []
    parts += ["e4m3 queries, keys, values and probabilities"] if regime.attention else []
    parts += [f"{regime.kv_cache} KV cache"] if regime.kv_cache else []
    parts += ["fused attention, activations and linear layers"] if regime.fused else []
    parts += [str(regime.conversion)] if regime.conversion != IEEE else []
    if regime.formats & {BF16_X1, BF16_X3}:
        parts.append("a TPU's passes as JAX describes them, unchecked on a TPU")
    parts += ["THE DEVICE'S DEFAULT matmul precision"] if regime.matmul_precision == "default" else []
    emulation = "; emulated" if regime.is_emulated_with(native_fp8=bool(native_fp8)) else ""
    if emulation and native_fp8 is None and not regime.is_emulated_with(native_fp8=True):
        emulation += " unless a study finds FP8 products on its device"
    trained = f"; {_about_training(regime)}" if training else ""
    return f"{', '.join(parts)}{rules}{trained}{emulation}"


def without_training(stored: Any) -> Any:
    """A regime's fields, or keys that hold regimes, less those that a forward pass does not read."""
    if isinstance(stored, list):
        return list(map(without_training, stored))
    if isinstance(stored, dict):
        return {
            key: without_training(value) for key, value in stored.items() if key not in (*_TRAINING_FIELDS, OPTIMIZER)
        }
    return stored


def _about_training(regime: "Regime") -> str:
    words = f"trains with {regime.optimizer_state} optimizer state, {regime.loss_scale}"
    if regime.update_rounding == "kahan":
        return f"{words}, Kahan summation of updates"
    if regime.update_rounding != "nearest":
        return f"{words}, {regime.update_rounding.replace('_', '-')} rounding of updates"
    return words


def _about_accumulators(regime: "Regime") -> str:
    if regime.chip:
        promoted = f" promoted every {regime.promote_every} terms" if regime.promote_every else ""
        return f"{regime.chip} accumulators{promoted} (modelled by instruction, not by kernel)"
    every = f" rounded every {regime.accumulate_every} terms" if regime.accumulator.bits < 32 else ""
    return f"{regime.accumulator} accumulators{every}"
