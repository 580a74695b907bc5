"""A model's stages and head, compiled for each regime."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from precision_lab.devices.compiler import Backend
from precision_lab.errors import InputError
from precision_lab.models.staged import HEAD, Architecture, Stage, Stream, Weights, shapes_of
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import Site
from precision_lab.streaming.switching import Flags, Switch
from precision_lab.transforms.autocast import as_output, as_stored, survey_of, walker_for
from precision_lab.transforms.sharding import jit_on
from precision_lab.transforms.survey import Survey
from precision_lab.transforms.three_pass import in_three_passes
from precision_lab.transforms.walker import Interceptor


class Programs:
    """Scopes are no part of jit's cache key, so a rule for one layer would leak into the rest. Instead,
    a stage's rules are resolved here, and stages share a program where they resolve alike.

    If `cached`, the rules are resolved for the KV cache too. Unless `may_loop`, no stage trades time for memory.
    """

    def __init__(self, model: Architecture, backend: Backend, *, cached: bool = False, may_loop: bool = True) -> None:
        self._head, self.backend = model.head, backend
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._switch_for = functools.cache(self._find_switch)
        self._apply = {stage.scope: (may_loop and stage.apply_in_less_memory) or stage.apply for stage in model.stages}

        def survey(stage: Stage) -> Survey:
            slots = jax.ShapeDtypeStruct((1, 2, *(stage.cache_shape or ())), np.float32)
            cache = {"own": (slots, slots)} if cached and stage.cache_shape else None
            return survey_of(stage.apply, shapes_of(stage.weights), example_stream(model, stage)._replace(cache=cache))

        parts = [*map_stages(survey, model), ("", survey_of(model.head, *example_head_inputs(model)))]
        self._sites = {name or HEAD: [site.under(name) for site in sorted(found.sites)] for name, found in parts}
        self.sites = [site for sites in self._sites.values() for site in sites]
        self.uncovered = [replace(op, site=op.site.under(name)) for name, found in parts for op in found.uncovered]

    def sites_of(self, scope: str) -> list[Site]:
        """Those of a stage, or of the head."""
        return self._sites[scope]

    def check(self, *regimes: Regime) -> None:
        """Raises for a regime that these programs could not honour."""
        for regime in regimes:
            regime.check_rules(self.sites)
            for recipe in filter(None, map(regime.recipe_at, self._sites[HEAD])):
                if not all(encoding.is_row_wise for encoding in (recipe.weights, recipe.activations) if encoding):
                    raise InputError(
                        f"Regime {regime.name!r}: the head is computed in slices, which the scales of {recipe} would "
                        "span. Confine the rule with `scope: '*layers'`, or give the head mxfp8."
                    )

    def stage(self, stage: Stage, regime: Regime) -> Callable[[Weights, Stream], Stream]:
        switch = self._switch_for(regime)
        if switch and (flags := switch.flags(regime, self.sites_of(stage.scope), stage.scope)):

            def run(flags: Flags, weights: Weights, stream: Stream) -> Stream:
                return self.run_stage(stage, switch.narrow, weights, stream, switch.by(flags, stage.scope))

            key = self.key(stage.scope, switch.narrow), self.key(stage.scope, switch.wide)
            return functools.partial(self.compile(key, run, regime), flags)
        return self.compile(self.key(stage.scope, regime), functools.partial(self.run_stage, stage, regime), regime)

    def head(self, regime: Regime) -> Callable[[jax.Array, jax.Array], jax.Array]:
        return self.compile(self.key(HEAD, regime), functools.partial(self.run_head, regime), regime)

    def key(self, scope: str, regime: Regime) -> Hashable:
        """Equal for two stages and regimes exactly when one program serves both."""
        formats = tuple((regime.decide(site)[0], regime.recipe_at(site)) for site in self._sites[scope])
        return self._apply.get(scope, scope), formats, regime.model_copy(update={"name": "", "rules": ()})

    def _find_switch(self, regime: Regime) -> Switch | None:
        """A switched program takes about as long to compile as two plain ones."""
        if not regime.rules:
            return None
        keys = {self.key(scope, regime) for scope in self._apply}
        return Switch.of(regime, self.sites) if len(keys) > len(set(self._apply.values())) + 1 else None

    def run_stage(
        self, stage: Stage, regime: Regime, weights: Weights, stream: Stream, intercept: Interceptor | None = None
    ) -> Stream:
        walker = walker_for(regime, stage.scope).through(in_three_passes(regime, self.backend.products), intercept)
        stream = self.backend.partitioner.split_rows(stream)
        return walker.call(self._apply[stage.scope], as_stored(weights, regime), stream)

    def run_head(
        self, regime: Regime, hidden: jax.Array, rows: jax.Array, intercept: Interceptor | None = None
    ) -> jax.Array:
        walker = walker_for(regime).through(in_three_passes(regime, self.backend.products), intercept)
        walker = replace(walker, param_argnums=(1,))
        hidden = self.backend.partitioner.split_rows(hidden)
        return as_output(walker.call(self._head, hidden, as_stored(rows, regime)), regime)

    def compile(self, key: Hashable, fn: Callable[..., Any], regime: Regime) -> Callable[..., Any]:
        """`fn` for this backend, with float64 available if `regime` needs it. One program for each key."""
        if key not in self._compiled:
            self._compiled.setdefault(key, jit_on(self.backend, fn))  # another thread may have come first
        return functools.partial(_call_with_x64, regime.needs_x64, self._compiled[key])


def blank_stream(model: Architecture, rows: int, length: int, source_length: int) -> Stream:
    """The shapes of what a block takes. Only a model with an encoder has another side."""

    def side(length: int) -> Stream:
        ids = jax.ShapeDtypeStruct((rows, length), np.int32)
        return Stream(ids, ids, jax.ShapeDtypeStruct((rows, length, model.head.width), np.float32))

    return side(length)._replace(other=side(source_length) if model.stages[0].is_encoder else None)


def example_stream(model: Architecture, stage: Stage) -> Stream:
    """Shapes at which to trace a stage, where any will do."""
    return stage.takes(None) if stage.takes else blank_stream(model, 1, 2, source_length=2)


def example_head_inputs(model: Architecture) -> tuple[Any, Any]:
    return blank_stream(model, 1, 2, source_length=2).hidden, jax.ShapeDtypeStruct(model.head.weight.shape, np.float32)


def map_stages(fn: Callable[[Stage], Any], model: Architecture) -> list[tuple[str, Any]]:
    """Each stage's scope with `fn` of it, which is called once for all stages that share an `apply`."""
    results = {apply: fn(stage) for apply, stage in {stage.apply: stage for stage in model.stages}.items()}
    return [(stage.scope, results[stage.apply]) for stage in model.stages]


def _call_with_x64(enabled: bool, fn: Callable[..., Any], *args: Any) -> Any:
    with jax.enable_x64(enabled):
        return fn(*args)
