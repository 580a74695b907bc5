"""The parts of a random program. Each maps a square stream `x` of about unit size to another.

A step also sees `places`, the integers from 0, and `tokens`, which is false at the first few. Its lines are a
template that `sources` spells for JAX or for PyTorch.
"""

import random
from dataclasses import dataclass, field

SIZE = 32


@dataclass(frozen=True)
class Step:
    kind: str
    lines: list[str]
    tables: dict[str, str] = field(default_factory=dict)  # buffers in PyTorch, and constants of the file in JAX
    layers: tuple[str, ...] = ()  # "linear" and "norm"


@dataclass(frozen=True)
class Draw:
    """The choices of one step. A `harsh` step takes scales that may harm `format`; only a real run says if they do."""

    random: random.Random
    format: str
    is_torch: bool
    harsh: bool = False

    def any(self, *options):
        return self.random.choice(options)

    def scale(self, mild, harsh):
        return self.random.choice(harsh if self.harsh else mild)

    def table(self, expression):
        return expression.replace("$maker", self.any("np", "$xp"))


def linear(draw):
    return Step("linear", [draw.any("x = $linear", "x = 0.7 * (x + $linear)")], layers=("linear",))


def activation(draw):
    name = draw.any("$nn.gelu", "$nn.silu", "$xp.tanh", "$nn.softplus", "$nn.sigmoid", "$nn.elu")
    return Step("activation", [f"x = {name}(x)"])


def stock_norm(draw):
    offset = draw.scale([0, 1], [30, 300, 1000])
    return Step("stock_norm", [f"x = x + {offset}", "x = $norm"], layers=("norm",))


def large_product(draw):
    gain = draw.scale([1, 4], [20, 60, 200])
    lines = [f"h = {gain} * $linear", "h = h @ h.T", f"x = x + h / {gain} / {gain * SIZE}"]
    return Step("large_product", lines, layers=("linear",))


def handwritten_norm(draw):
    gain, epsilon, rows = draw.scale(
        [(1, 1e-5, "x"), (8, 1e-6, "x")],
        [(300, 1e-6, "x"), (100, 1e-6, "x"), (1e-4, 1e-12, "x"), (1, 1e-12, "x * tokens[:, None]")],
    )
    lines = [f"h = {gain} * {rows}"]
    if draw.random.random() < 0.3:
        lines.append("h = h.$to($xp.float32)")
    lines.append(f"h = h * $rsqrt((h * h).mean(-1, keepdims=True) + {epsilon})")
    return Step("handwritten_norm", [*lines, "x = h.$to(x.dtype)"])


def variance_by_moments(draw):
    offset = draw.scale([0, 0.25], [8, 30, 100])
    lines = [
        f"h = (x + {offset}).$to({draw.any('x.dtype', 'x.dtype', '$xp.float32')})",
        "mean = h.mean(-1, keepdims=True)",
        "variance = (h * h).mean(-1, keepdims=True) - mean * mean",
        "x = ((h - mean) * $rsqrt(variance + 0.01)).$to(x.dtype)",
    ]
    return Step("variance_by_moments", lines)


def rotary(draw):
    start, fastest = draw.scale([(0, 0.05), (4, 0.03)], [(500, 1), (4096, 1), (30_000, 1)])
    rates = draw.table(f"{fastest} * 100.0 ** -($maker.arange({SIZE // 2}) / {SIZE // 2})")
    angles = draw.any(
        "at.$to($xp.float32)[:, None] * $rates.$to($xp.float32)",
        "at.$to($xp.float32)[:, None] @ $rates.$to($xp.float32)[None]",
        "at.$to(x.dtype)[:, None] * $rates.$to(x.dtype)",
        "at[:, None] * $rates",
    )
    lines = [
        f"at = {draw.any('places', f'$xp.arange({SIZE})')} + {start}",
        f"angles = {angles}",
        "x = x * $xp.concatenate([$xp.cos(angles), $xp.sin(angles)], -1).$to(x.dtype)",
    ]
    return Step("rotary", lines, {"rates": rates})


def grid(draw):
    end = draw.scale([1, 2], [100, 700, 5000])
    points = draw.any(
        f"$xp.linspace(0, {end}, {SIZE}, dtype=x.dtype)", f"$xp.arange({SIZE}, dtype=x.dtype) * {end / 31:.4f}"
    )
    wave = draw.any("$xp.cos(points)", "$xp.cos(points.$to($xp.float32)).$to(x.dtype)")
    return Step("grid", [f"points = {points}", f"x = x + {wave}[:, None]"])


def lookup(draw):
    offset = draw.scale([0, 1], [100, 1000, 1e5])
    table = draw.table(f"{offset} + $maker.sin(1.7 * $maker.arange({SIZE}))")
    array = "$table" if draw.is_torch else "jnp.asarray($table)"  # NumPy cannot index by a traced array
    entries = f"{array}.$to({draw.any('x.dtype', '$xp.float32')})"
    lines = [f"entries = {entries}[places]", "x = x + (entries - entries.mean()).$to(x.dtype)"]
    return Step("lookup", lines, {"table": table})


def attention(draw):
    lowest = "$xp.finfo(scores.dtype).min"
    large = ["-1e9", "-2.3819763e38", "$xp.finfo($xp.float32).min"]
    is_padded = draw.harsh or draw.random.random() < 0.3
    # A padded row attends to nothing, so -inf would be NaN there in FP32 too.
    fill = draw.scale([lowest, "-1e4"] if is_padded else [lowest, "-1e4", "-$xp.inf", *large], [*large, lowest])
    maskings = [f"$xp.where(keep, scores, {fill})"]
    if draw.harsh or not is_padded:
        maskings.append(f"scores + $xp.where(keep, 0.0, {fill}).$to(scores.dtype)")
    causal = "places[:, None] >= places"
    lines = [
        f"keep = ({causal}) & tokens" if is_padded else f"keep = {causal}",
        f"scores = $linear @ x.T / {SIZE // 2}",
        f"scores = {draw.any(*maskings)}",
        f"weights = $nn.softmax({draw.any('scores', 'scores.$to($xp.float32)')}, -1)",
        "x = x + weights.$to(x.dtype) @ x",
    ]
    return Step("attention", lines, layers=("linear",))


def handwritten_softmax(draw):
    gain = draw.scale([0.5, 1], [5, 8])
    lines = [f"h = $xp.exp({gain} * x)", "x = x + h / h.sum(-1, keepdims=True)"]
    return Step("handwritten_softmax", lines)


def clamp(draw):
    gain, margin = draw.scale([(0.5, 2**-4), (0.3, 1e-6)], [(5, 1e-4), (8, 1e-6), (4, 1e-3)])
    use = draw.any("x = x + miss", "x = x + $xp.exp(miss)")  # the second is finite, though its gradient may not be
    return Step("clamp", [f"hit = $nn.sigmoid({gain} * x).clip(max=1 - {margin})", "miss = $xp.log1p(-hit)", use])


def cancellation(draw):
    offset = draw.scale([0.5, 1], [30, 300, 3000])
    return Step("cancellation", [f"h = x + {offset}", f"x = h - {offset}"])


def total(draw):
    gain = draw.scale([1, 4], [300, 3000])
    summed, count = draw.any(("h.sum()", SIZE * SIZE), ("h.sum(0)", SIZE), ("h.cumsum(0)", SIZE))
    return Step("total", [f"h = {gain} * x * x", f"x = x + {summed} / {count} / {gain}"])


def distance(draw):
    gain = draw.scale([0.1, 0.2], [1e-5, 3e-5])
    return Step("distance", [f"h = {gain} * x", "x = x + $xp.sqrt((h * h).sum(-1, keepdims=True))"])


def log_density(draw):
    width = draw.scale([2, 4], [5e-3, 1e-4])
    return Step("log_density", [f"x = x - 0.5 * (x / {width}) ** 2"])


def recurrence(draw):
    passes, decay = draw.scale([(3, 0.75), (4, 0.9)], [(24, 0.9985), (32, 1.003)])
    return Step("recurrence", [*loop(draw, f"h = h * {decay}", start="x", over=f"$xp.arange({passes})"), "x = h"])


def loop(draw, line, start, over):
    """Runs `line`, which makes the next `h`, for each `item` of `over`."""
    if draw.is_torch:
        return [f"h = {start}", f"for item in {over}:", f"    {line}"]
    return ["def body(h, item):", f"    {line}", "    return h, None", f"h, _ = jax.lax.scan(body, {start}, {over})"]


_IN_BOTH = [stock_norm, variance_by_moments, rotary, rotary, grid, lookup, clamp, cancellation]
HAZARDS = {
    "bf16": [*_IN_BOTH, recurrence],
    "fp16": [
        *_IN_BOTH,
        *[attention, attention, handwritten_norm, handwritten_norm],
        *[large_product, handwritten_softmax, total, distance, log_density],
    ],
}
EVERY_STEP = list(dict.fromkeys([linear, activation, *HAZARDS["bf16"], *HAZARDS["fp16"]]))
