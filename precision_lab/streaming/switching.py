"""One program for all blocks, where a regime leaves other linear layers wide in each.

A fix that was chosen tensor by tensor can make every block differ from the rest, and each would be a compilation.
So each linear layer is compiled both ways, and a flag chooses between them as the program runs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from precision_lab.numerics.dtypes import cast
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import Site
from precision_lab.transforms.casting import Treatment, evaluate, format_of, treatment
from precision_lab.transforms.primitives import Kind
from precision_lab.transforms.walker import Handler, Interceptor, Operation, Value

Flags = Mapping[str, bool]  # by the scope of a linear layer within its stage: whether it is wide


@dataclass(frozen=True)
class Switch:
    """Two regimes that differ in their linear layers alone."""

    narrow: Regime
    wide: Regime

    @classmethod
    def of(cls, regime: Regime, sites: Sequence[Site]) -> "Switch | None":
        """None unless some rules do nothing but give linear layers a format, and all give the same."""

        def only_widens_layers(rule: Rule) -> bool:
            return not rule.recipe and all("linear" in site.roles for site in filter(rule.matches, sites))

        widening = list(filter(only_widens_layers, regime.rules))
        if len({rule.format for rule in widening}) != 1:
            return None
        others = tuple(rule for rule in regime.rules if rule not in widening)
        everywhere = Rule(role="linear", format=widening[0].format)
        return cls(
            regime.model_copy(update={"rules": others}), regime.model_copy(update={"rules": (everywhere, *others)})
        )

    def flags(self, regime: Regime, sites: Iterable[Site], stage: str) -> Flags | None:
        """Those with which a stage computes what `regime` says at each of its `sites`, if there are any."""

        def agrees(other: Regime, layer: list[Site]) -> bool:
            return all(_arithmetic(other, site) == _arithmetic(regime, site) for site in layer)

        layers: dict[str, list[Site]] = {}
        for site in sites:
            if "linear" in site.roles:
                layers.setdefault(site.within(stage).scope, []).append(site)
        if not all(agrees(self.narrow, layer) or agrees(self.wide, layer) for layer in layers.values()):
            return None
        return {scope: not agrees(self.narrow, layer) for scope, layer in layers.items()}

    def by(self, flags: Mapping[str, Any], stage: str) -> Interceptor:
        """For a walk in the narrow regime."""

        def intercept(handler: Handler, op: Operation, operands: Sequence[Value]) -> Sequence[Any]:
            if "linear" not in op.site.roles or not self._differs(op, operands):
                return handler(op, operands)
            ways = [lambda: list(handler(op, operands)), lambda: evaluate(self.wide, op, operands)]
            dtypes = [jnp.promote_types(a.dtype, b.dtype) for a, b in zip(*map(jax.eval_shape, ways), strict=True)]
            narrow, wide = (lambda way=way: list(map(cast, way(), dtypes)) for way in ways)
            return jax.lax.cond(flags[op.site.within(stage).scope], wide, narrow)

        return intercept

    def _differs(self, op: Operation, operands: Sequence[Value]) -> bool:
        if treatment(op, operands) is not Treatment.CHOSEN:
            return False
        if op.kind is Kind.MATMUL:
            return _arithmetic(self.narrow, op.site) != _arithmetic(self.wide, op.site)
        return format_of(self.narrow, op, operands) != format_of(self.wide, op, operands)


def _arithmetic(regime: Regime, site: Site) -> tuple[Any, Any]:
    return regime.decide(site).format, regime.recipe_at(site)
