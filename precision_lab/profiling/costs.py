"""What a regime costs, counted from the shapes of a forward pass and not timed."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from precision_lab.data.windows import Window, make_batches
from precision_lab.models.staged import Architecture, Stream, opening_stream, shapes_of
from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.formats import Format
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import Site
from precision_lab.streaming.programs import example_head_inputs, example_stream, map_stages
from precision_lab.transforms.autocast import call_in
from precision_lab.transforms.casting import Treatment, format_of, treatment, weight_place
from precision_lab.transforms.primitives import Kind
from precision_lab.transforms.walker import Handler, Operation, Value

_LEAST_PRICE = 1e-6  # of what writes no values of its own, such as the KV cache or a comparison


@dataclass(frozen=True)
class Costs:
    """For each site, over one window: matmul FLOPs, weights read by its matmuls, and values written."""

    flops: Counter[Site] = field(default_factory=Counter)
    weights: Counter[Site] = field(default_factory=Counter)
    values: Counter[Site] = field(default_factory=Counter)
    terms: dict[Site, int] = field(default_factory=dict)  # in the longest sum of its products
    written_fp8_terms: dict[Site, int] = field(default_factory=dict)  # of those that the function itself casts to FP8
    tokens: int = 1
    counts_passes: bool = False  # of a loop whose length is known. Otherwise its body counts once
    written: dict[Site, Format] = field(default_factory=dict)  # the function's own narrow types

    def count(self, handler: Handler, op: Operation, operands: Sequence[Value]) -> Sequence[Any]:
        """An interceptor."""
        how = treatment(op, operands)
        if how in (Treatment.CHOSEN, Treatment.AS_WRITTEN) and op.kind is not Kind.STORE:
            passes = (op.loop.length or 1) * (op.loop.runs or 1) if op.loop and self.counts_passes else 1
            self.values[op.site] += passes * sum(result.size for result in op.results if is_float(result))
            if op.kind is Kind.MATMUL:
                self.flops[op.site] += passes * 2 * op.results[0].size * _terms(op)
                self.terms[op.site] = max(self.terms.get(op.site, 0), _terms(op))
                if all(is_float(x) and x.dtype.itemsize == 1 for x in op.operands[:2]):
                    self.written_fp8_terms[op.site] = max(self.written_fp8_terms.get(op.site, 0), _terms(op))
                weights = op.operands[weight_place(operands)].size if "linear" in op.site.roles else 0
                self.weights[op.site] += passes * weights
            if how is Treatment.AS_WRITTEN and (fmt := format_of(get_regime("fp32"), op, operands)) and fmt.bits < 32:
                self.written[op.site] = fmt
        return handler(op, operands)

    def include(self, part: "Costs", scope: str = "") -> None:
        """Adds those of a part that lies in `scope`."""
        for field_name in ("flops", "weights", "values", "terms", "written_fp8_terms", "written"):
            getattr(self, field_name).update({site.under(scope): x for site, x in getattr(part, field_name).items()})

    def flop_share(self, rule: Rule) -> float:
        return _share(self.flops, rule.matches)

    def weight_share(self, is_counted: Callable[[Site], object]) -> float:
        """Of the weights that linear layers read, the head's among them."""
        return _share(self.weights, is_counted)

    def price(self, rule: Rule) -> float:
        """What promoting costs, for ranking. Matmuls dominate, but no operation is quite free."""
        return max(self.flop_share(rule) + _share(self.values, rule.matches) / 20, _LEAST_PRICE)

    def bits_per_value(self, regime: Regime) -> float:
        """Over the weights of the blocks' linear layers, as their products read them, with their scales."""
        counts = {site: n for site, n in self.weights.items() if "head" not in site.roles}
        bits = {site: (regime.weight_encoding(site) or regime.decide(site).format).bits for site in counts}
        return sum(n * bits[site] for site, n in counts.items()) / sum(counts.values())

    def bits_per_weight(self, regime: Regime, parameters: int) -> float:
        """Over all `parameters`, as a file would hold them. Those that no product reads are in the compute format."""
        others = (parameters - self.weights.total()) * regime.compute_format.stored_bits
        return (self._weight_bits(regime) + others) / parameters

    def bits_per_multiplied_weight(self, regime: Regime) -> float:
        """Over the weights of every linear layer, the head's among them."""
        return 8 * self.of(regime)["weight_bytes"] / self.weights.total() if self.weights.total() else math.nan

    def of(self, regime: Regime) -> dict[str, float]:
        """`fp32_flop_share` is of all matmul FLOPs. Bytes count every result, as if nothing were fused."""
        bits = {site: self._format(regime, site).stored_bits for site in self.values}
        wide_flops = sum(n for site, n in self.flops.items() if bits[site] >= 32 and not regime.narrows(site))
        return {
            "fp32_flop_share": wide_flops / self.flops.total() if self.flops.total() else math.nan,
            "flops_per_token": self.flops.total() / self.tokens,
            "weight_bytes": round(self._weight_bits(regime) / 8),
            "activation_bytes_per_token": sum(n * bits[site] for site, n in self.values.items()) / 8 / self.tokens,
        }

    def _weight_bits(self, regime: Regime) -> float:
        def bits(site: Site) -> float:
            encoding = regime.weight_encoding(site)
            return encoding.bits if encoding else self._format(regime, site).stored_bits

        return sum(n * bits(site) for site, n in self.weights.items())

    def _format(self, regime: Regime, site: Site) -> Format:
        keeps_own_type = regime.as_written and site in self.written and not regime.overrides_casts(site)
        return self.written[site] if keeps_own_type else regime.decide(site).format


def count_costs(model: Architecture, window: Window) -> Costs:
    """Stages that are alike, and that take the same shapes, are traced once."""
    (batch,) = make_batches([window])
    costs, stream = Costs(tokens=batch.size), opening_stream(batch)
    traced: dict[Hashable, tuple[Costs, Stream]] = {}
    for stage in model.stages:
        entering = stage.entering(stream)
        key = stage.apply, tuple(x.shape for x in jax.tree.leaves(entering))
        if key not in traced:
            traced[key] = _traced(stage.apply, shapes_of(stage.weights), entering)
        part, stream = traced[key]
        costs.include(part, stage.scope)
    costs.include(_of_head(model, stream.hidden))
    return costs


def count_weights(model: Architecture) -> Costs:
    """Only the `weights` of `count_costs`, and far sooner: each kind of stage is traced once."""
    costs = Costs()
    stages = map_stages(
        lambda stage: _traced(stage.apply, shapes_of(stage.weights), example_stream(model, stage))[0], model
    )
    for scope, part in [*stages, ("", _of_head(model, example_head_inputs(model)[0]))]:
        costs.weights.update({site.under(scope): n for site, n in part.weights.items()})
    return costs


def _of_head(model: Architecture, hidden: Any) -> Costs:
    rows = example_head_inputs(model)[1]
    return _traced(lambda rows, hidden: model.head(hidden, rows), rows, hidden)[0]  # parameters go first


def _traced(fn: Callable[..., Any], *args: Any) -> tuple[Costs, Any]:
    """Its costs, and the shapes of its results."""
    costs = Costs()
    return costs, jax.eval_shape(functools.partial(call_in, get_regime("fp32"), fn, tap=costs.count), *args)


def _terms(op: Operation) -> int:
    """How many products are summed for each element of the result."""
    if op.primitive == "conv_general_dilated":
        kernel, outputs = op.operands[1].shape, op.params["dimension_numbers"].rhs_spec[0]
        return math.prod(n for axis, n in enumerate(kernel) if axis != outputs)
    numbers = op.params.get("dimension_numbers") or op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return math.prod(op.operands[0].shape[axis] for axis in numbers[0][0])


def _share(counts: Counter[Site], is_counted: Callable[[Site], object]) -> float:
    return sum(n for site, n in counts.items() if is_counted(site)) / (counts.total() or 1)
