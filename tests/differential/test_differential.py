"""A few seeds of each kind. `benchmarks/differential.py` runs thousands, and its `--show KIND SEED` prints one."""

import logging

import pytest

from tests.differential import checks
from tests.differential.trials import trial

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(autouse=True)
def quiet_export():
    """pytest gives a handler to each logger that does not propagate, and export would then log all that it does."""
    trace = logging.getLogger("torch.__trace")
    trace.propagate, trace.handlers = True, []


def case(kind, seed, about):
    mark = pytest.mark.torch if kind.endswith("torch") else pytest.mark.heavy
    return pytest.param(kind, seed, marks=mark, id=f"{kind} {seed}: {about}")


def violations(found):
    return [check.__name__ for check in checks.NEVER if check(found)]


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        case("jax", 6, "cancellation"),
        case("jax", 111, "grid"),
        case("linen", 13, "stock_norm"),
        case("torch", 53, "distance"),
        case("torch", 104, "rotary"),
    ],
)
def test_what_really_fails_passes_under_no_name(kind, seed):
    found = trial(kind, seed)
    assert found["answers"] and not checks.is_sound(found)
    assert not violations(found), found


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        case("jax", 21, "gradients of norms"),
        case("linen", 46, "attention"),
        case("torch", 17, "gradients under autocast"),
        case("torch", 62, "handwritten_norm"),
    ],
)
def test_what_is_really_sound_passes(kind, seed):
    found = trial(kind, seed)
    assert checks.is_sound(found)
    assert set(checks.verdicts(found)) <= set(checks.PASSES) and not violations(found), found


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        case("planted_jax", 0, "square"),
        case("planted_jax", 2, "cancellation"),
        case("planted_jax", 7, "bad_pass"),
        case("planted_jax", 8, "overflow_in_a_derivative"),
        case("planted_linen", 5, "underflow_in_a_derivative"),
        case("planted_linen", 6, "running_total"),
        case("planted_torch", 1, "product"),
        case("planted_torch", 3, "vanishing_epsilon"),
        case("planted_torch", 4, "rounded_bound"),
    ],
)
def test_a_planted_fault_is_named_by_its_line(kind, seed):
    found = trial(kind, seed)
    assert found["answers"], "the real runs do not confirm the fault"
    assert not violations(found), found
    assert not checks.misses_the_line(found), found
    assert not checks.misses_the_phase(found) and not checks.misses_the_pass(found), found
