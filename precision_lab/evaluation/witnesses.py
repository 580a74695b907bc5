"""Witnesses: the caller's code, really run as they would run it. A regime only predicts what that gives.

A regime is traced in FP32, so it cannot see what follows the dtype: a buffer that `.to()` casts, a grid that is made in
the input's dtype, a mask that no longer fits.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from precision_lab.analysis.outputs import Outputs
from precision_lab.errors import InputError
from precision_lab.evaluation.calls import Call, named
from precision_lab.evaluation.module_calls import as_written_call
from precision_lab.numerics.formats import Format
from precision_lab.numerics.presets import automatic_cast, get_regime, plain_cast
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import Site
from precision_lab.transforms.originals import Originals
from precision_lab.transforms.survey import Survey
from precision_lab.transforms.twins import uncast
from precision_lab.transforms.walker import Operation

if TYPE_CHECKING:
    from precision_lab.models.pytorch.invocation import Invocation


@dataclass(frozen=True)
class Witness:
    how: str  # as in `on float16 arguments`
    outputs: Outputs
    replica: Callable[[], Call] | None = None  # what it ran, as written, on which a cause can be sought
    is_narrow: bool = True  # false for a function that widens its products itself, so that its pass says nothing


class NarrowTracing(NamedTuple):
    """A JAX function on 16-bit arrays."""

    call: Call
    survey: Survey

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers in that dtype, which are others than FP32's."""
        return any(op.equation for op in self.survey.narrowed)


def narrow_tracing(call: Call, fmt: Format) -> NarrowTracing | None:
    """None for a function that refuses such arrays, as an FFT does, or a loop whose carry would change its dtype."""
    narrow, survey = call.cast_to(fmt.dtype), Survey(get_regime("fp32"))
    try:
        narrow.show(survey.regime, survey)
    except (TypeError, ValueError, AssertionError, NotImplementedError):
        return None
    return NarrowTracing(narrow, survey)


def function_witness(
    regime: Regime, narrow: NarrowTracing | None, originals: Callable[[], Originals]
) -> Witness | None:
    """For a plain preset. Any other regime is run with `autocast`, which is what was measured.

    Whoever declares a role means the regime to keep it wide, so the witness does too.
    """
    if not (fmt := plain_cast(regime)) or not narrow or not narrow.survey.written or narrow.draws:
        return None
    fp32, call, how = get_regime("fp32"), narrow.call, f"on {fmt.dtype.name} arguments"

    def is_declared_wide(site: Site) -> bool:
        return site not in narrow.survey.stock_norms and not regime.narrows(site.without_guesses())

    def is_widened(op: Operation) -> bool:
        return is_declared_wide(op.site)

    if any(map(is_declared_wide, narrow.survey.written)):
        restoring = originals().restoring(is_widened)
        call = dataclasses.replace(call, beneath=lambda regime: [uncast(fp32, is_widened), restoring])
        how += ", with the roles that it declares in FP32"
    is_narrow = narrow.survey.has_narrow_product or not narrow.survey.has_product
    try:
        return Witness(how, call.outputs(fp32), lambda: call, is_narrow)
    except NotImplementedError:  # the device has no such kernel in that dtype, as for a Cholesky factorisation
        return None


class Crash(NamedTuple):
    """A witness that raised an error, as it would for the caller."""

    how: str
    message: str


def module_witness(regime: Regime, invocation: "Invocation", call: Call) -> Witness | Crash | None:
    """None where PyTorch cannot run it here: a quantised regime, or an operation that has no such kernel on a CPU."""
    try:
        found = _as_run(regime, invocation)
    except InputError:
        return None
    if not found:
        return None
    how, real = found
    try:
        outputs = call.padding.left_out(named(real.outputs()))
    except InputError as error:
        return None if isinstance(error.__cause__, NotImplementedError) else Crash(how, str(error))

    @functools.cache
    def replica() -> Call:
        return dataclasses.replace(as_written_call(real), padding=call.padding)

    is_exported = plain_cast(regime) or automatic_cast(regime)
    return Witness(how, outputs, replica if is_exported else None)


def _as_run(regime: Regime, invocation: "Invocation") -> "tuple[str, Invocation] | None":
    from precision_lab.models.pytorch.applying import in_regime

    if regime.as_written:
        return None if regime.rules else ("in PyTorch itself", invocation.copied())
    if fmt := plain_cast(regime):
        return f"after .to(torch.{fmt.dtype.name})", invocation.cast(fmt.dtype)
    if fmt := automatic_cast(regime):
        return f"under torch.autocast with {fmt.dtype.name}", invocation.under_autocast(fmt.dtype)
    if all(fmt.bits >= 32 for fmt in regime.formats):
        return None
    wide = invocation.copied(np.float32)
    return "after apply_to_torch", dataclasses.replace(wide, module=in_regime(wide, regime)[0])
