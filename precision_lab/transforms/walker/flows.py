"""What each result of a function owes to its arguments, worked out from the jaxpr alone. Nothing is computed."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from jax.extend import core

from precision_lab.transforms.walker import origins
from precision_lab.transforms.walker.values import Operation
from precision_lab.transforms.walker.walk import Walker


class Fact(Protocol):
    """Something that is known of a value."""

    def __or__(self, other: Self, /) -> Self:
        """What is known of a value that may be either. Taken over and over, as in a loop, it has to settle."""


FactT = TypeVar("FactT", bound=Fact)


def flow(
    jaxpr: Any,
    inputs: Sequence[FactT],
    rule: Callable[[Operation, Sequence[FactT]], FactT],
    of_constant: Callable[[Any], FactT],
) -> list[FactT]:
    """The fact of each result. `rule` gives that of an operation's results, and `of_constant` is given a shape."""

    def through(walker: Walker, jaxpr: Any, inputs: Sequence[FactT]) -> list[FactT]:
        jaxpr = origins.opened(jaxpr)
        facts = dict(zip(jaxpr.invars[len(jaxpr.invars) - len(inputs) :], inputs, strict=True))

        def read(var: Any) -> FactT:
            return facts[var] if isinstance(var, core.Var) and var in facts else of_constant(var.aval)

        for eqn in jaxpr.eqns:
            facts.update(zip(eqn.outvars, of_results(walker.at(eqn), eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def of_results(walker: Walker, eqn: Any, operands: list[FactT]) -> list[FactT]:
        name = eqn.primitive.name
        if name in (*origins.CALLS, *origins.DERIVATIVE_RULES, origins.SHARD_MAP):
            return through(walker, origins.body_of(eqn), operands)
        if name in origins.LOOPS:
            return after_any_pass(walker, eqn, operands)
        if name == "cond":
            first, *others = (through(walker, branch, operands[1:]) for branch in eqn.params["branches"])
            for other in others:
                first = list(map(operator.or_, first, other))
            return first
        return [rule(walker.operation(eqn), operands)] * len(eqn.outvars)

    def after_any_pass(walker: Walker, loop: Any, operands: list[FactT]) -> list[FactT]:
        body = origins.body_of(loop)
        while True:
            results = through(walker, body, operands[len(operands) - len(origins.opened(body).invars) :])
            merged = list(operands)
            for result, place in origins.carries(loop).items():
                merged[place] |= results[result]
            if merged == operands:
                return results
            operands = merged

    return through(Walker(lambda op, operands: (), guesses=()), jaxpr, inputs)
