"""What precision_lab says of a program, through its public calls alone."""

import functools
import traceback
import warnings

import jax

import precision_lab as pl

BUDGET = 0.03  # a few layers in BF16 are off by about 0.01
_JUDGING = {"logits": False, "kl_budget": BUDGET}


def _recorded(question):
    """A crash is an answer too, and must not end a run of thousands."""

    @functools.wraps(question)
    def asked(program, module):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return question(program, module)
            except Exception:
                return {"verdict": "crash", "findings": [traceback.format_exc(limit=-4)]}

    return asked


@_recorded
def compared(program, module):
    table = pl.compare(*_subject(program, module), regimes=[program.regime], **_JUDGING)
    row = table.iloc[-1]
    return {"verdict": row.verdict, "error": float(row.worst_error), "findings": list(table.findings)}


@_recorded
def audited(program, module):
    table = pl.audit(*_subject(program, module), regime=program.regime, **_JUDGING)
    found = table.attrs
    cause = {key: found.get(key) for key in ("first_line", "first_phase", "first_iteration")}
    return {
        "verdict": found["verdict"],
        "error": float(found["worst_error"]),
        "findings": list(table.findings),
        **cause,
    }


@_recorded
def scaled(program, module):
    """Whether a PyTorch module has a usable loss scale, and which of those is nearest to 1."""
    options = {"formats": program.format, "regimes": program.regime, "loss_scales": [1]}
    table = pl.gradient_underflow(module.objective, *module.arguments, **options)
    row, findings = table.iloc[0], list(table.findings)
    if not row.usable:
        return {"verdict": "unusable", "findings": findings}
    scale = min(max(1.0, row.min_loss_scale), row.max_loss_scale)
    return {"verdict": "usable", "loss_scale": float(scale), "findings": findings}


def _subject(program, module):
    if not program.backward:
        return module.model, *module.arguments
    if program.framework != "torch":
        return module.gradient, *module.arguments
    loss, params = pl.from_torch(module.objective, *module.arguments)
    return jax.grad(loss), params, *module.inputs
