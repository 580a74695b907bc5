"""Faults that lie within one line. Each comes with its cure: the same step, with that line's arithmetic in FP32."""

from dataclasses import dataclass, replace

from tests.differential.steps import SIZE, Step, loop

MARK = "  # planted"


@dataclass(frozen=True)
class Fault:
    step: Step  # its faulty line ends in MARK
    cure: Step
    needs_gradient: bool = False  # the forward pass alone shows nothing
    phase: str = "forward"  # of the operation at fault
    iteration: int | None = None


def _in_line(kind, expression, before=(), **traits):
    step = Step(kind, [*before, f"x = {expression}{MARK}"])
    cure = [*before, "dtype, x = x.dtype, x.$to($xp.float32)", f"x = ({expression}).$to(dtype)"]
    return Fault(step, replace(step, lines=cure), **traits)


def square(draw):
    gain = draw.any(300, 500)
    mean = f"(({gain} * x) ** 2).mean(-1, keepdims=True)"
    return _in_line("square", draw.any(f"x + {mean} / {gain} / {gain}", f"{gain} * x * $rsqrt({mean})"))


def product(draw):
    gain = draw.any(150, 400)
    return _in_line("product", f"x + ({gain} * x) @ ({gain} * x.T) / {gain} / {gain * SIZE}")


def cancellation(draw):
    offset = draw.any(1, 3) * {"bf16": 200, "fp16": 2000}[draw.format]
    return _in_line("cancellation", f"(x + {offset}) - {offset}")


def vanishing_epsilon(draw):
    expression = f"x * $rsqrt((x * x).mean(-1, keepdims=True) + {draw.any(1e-8, 1e-12)})"
    return _in_line("vanishing_epsilon", expression, before=["x = x * tokens[:, None]"])


def rounded_bound(draw):
    return _in_line("rounded_bound", f"x + $xp.log1p(-(2 * x).clip(max=1 - {draw.any(1e-4, 2e-4)}, min=-1)) / 64")


def underflow_in_a_derivative(draw):
    expression = f"x + $xp.sqrt((({draw.any(1e-5, 2e-5)} * x) ** 2).sum(-1, keepdims=True))"
    return _in_line("underflow_in_a_derivative", expression, needs_gradient=True)  # the forward square is at fault


def overflow_in_a_derivative(draw):
    expression = f"x + 1e-3 * ({draw.any(1e-3, 2e-3)} + 1e-4 * $xp.tanh(x)) ** -1"  # which has the power −2
    return _in_line("overflow_in_a_derivative", expression, needs_gradient=True, phase="backward")


def running_total(draw):
    def adding(line, start):
        terms = f"terms = 0.003 + {spread} * $xp.tanh(x[:16])"  # each is under half of BF16's spacing at 1
        return Step("running_total", [terms, *loop(draw, line, start, "terms"), "x = x * h.$to(x.dtype)"])

    spread = draw.any(0.0004, 0.0008)
    ones = "$xp.ones_like(x[0])"
    return Fault(adding(f"h = h + item{MARK}", ones), adding("h = h + item", f"{ones}.$to($xp.float32)"))


def bad_pass(draw):
    def passing(line):
        return Step(
            "bad_pass", [*loop(draw, line, "x", "$gains.$to(x.dtype)"), "x = h"], {"gains": f"np.array({gains})"}
        )

    bad = draw.random.randrange(5)
    gains = [2.0**15 if each == bad else 2.0 for each in range(5)]
    cured = "h = (4 * h.$to($xp.float32) * item / item / 4).$to(h.dtype)"
    iteration = None if draw.is_torch else bad  # a loop in Python leaves no passes to count
    return Fault(passing(f"h = 4 * h * item / item / 4{MARK}"), passing(cured), iteration=iteration)


FAULTS = [
    (square, ["fp16"]),
    (product, ["fp16"]),
    (cancellation, ["bf16", "fp16"]),
    (vanishing_epsilon, ["fp16"]),
    (rounded_bound, ["bf16", "fp16"]),
    (underflow_in_a_derivative, ["fp16"]),
    (running_total, ["bf16"]),
    (bad_pass, ["fp16"]),
    (overflow_in_a_derivative, ["fp16"]),
]
