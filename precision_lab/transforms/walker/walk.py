"""The walk itself: through a jaxpr's equations in order, and into whatever they hold."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from precision_lab.devices.compiler import jit
from precision_lab.errors import InputError
from precision_lab.numerics.dtypes import cast, is_float, is_narrow_float, is_wide_float
from precision_lab.numerics.sites import ROLES, TOP, Site, short_line
from precision_lab.transforms.markers import RECOMPUTED, descend, with_implied_role
from precision_lab.transforms.primitives import CONSTANT, ENTRY, KERNEL_INPUT, KERNEL_OUTPUT, Kind, Origin, kind_of
from precision_lab.transforms.walker import derivatives, origins
from precision_lab.transforms.walker.frames import callers_line, is_in_stock_norm
from precision_lab.transforms.walker.kernels import Kernel, is_in_library_function, kernel_of
from precision_lab.transforms.walker.origins import CALLS, DERIVATIVE_RULES, LOOPS, SHARD_MAP, body_of, opened
from precision_lab.transforms.walker.stepping import STEPPERS
from precision_lab.transforms.walker.values import (
    FLOAT32,
    Handler,
    Interceptor,
    Loop,
    Operation,
    Value,
    Watcher,
    are_constant,
    bind,
    pick,
    split_arrays,
)

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Walker:
    """`handler` evaluates each operation. Wide floats cross into and out of loops as `boundary`."""

    handler: Handler
    boundary: np.dtype = FLOAT32
    site: Site = Site()  # noqa: RUF009 (frozen)
    watcher: Watcher | None = None
    param_argnums: tuple[int, ...] = (0,)
    as_written: bool = False  # trace narrow arguments as they are
    undoes_casts: bool = False  # the handler may leave wide what was traced narrow, so that crosses as `boundary` too
    finds_kernels: bool = False
    unrolls: bool = False  # each pass of a scan is walked by itself, and `remat` is inlined
    guesses: tuple[str, ...] = ROLES  # the roles that a name may give
    tables: Origin = Origin.DATA  # the origin of the float arrays that the function closes over
    is_fused: bool = False  # inside a kernel
    is_mapped: bool = False  # inside a `shard_map`
    is_backward: bool = False
    enclosure: str = ""
    loop: Loop | None = None
    line: str = ""
    is_stock: bool = False
    is_recomputed: bool = False

    def through(self, *interceptors: Interceptor | None) -> "Walker":
        """This walker with its handler wrapped in each of `interceptors`, from the inside out."""
        walker = self
        for intercept in filter(None, interceptors):
            watcher = intercept if isinstance(intercept, Watcher) else walker.watcher
            walker = replace(walker, handler=functools.partial(intercept, walker.handler), watcher=watcher)
        return walker

    def call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`fn(*args, **kwargs)` through the handler. Leaves that are no arrays stay static."""
        arrays, rebuild = split_arrays((args, kwargs))
        are_weights = [i in self.param_argnums for i, arg in enumerate([*args, kwargs]) for _ in split_arrays(arg)[0]]

        def on_arrays(*tracers: Any) -> Any:
            args, kwargs = rebuild(tracers)
            return fn(*args, **kwargs)

        results = self.follow(on_arrays, *map(origins.given, map(jnp.asarray, arrays), are_weights))
        self._leave(jax.tree.leaves(results))
        return jax.tree.map(lambda value: jnp.asarray(value.array), results)

    def follow(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`call` from pytrees of values to a pytree of values, which thus keep their origins."""
        avals = jax.tree.map(lambda value: self._as_traced(jax.typeof(value.array)), args)
        with jax.disable_jit() if self.unrolls else contextlib.nullcontext():
            jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*avals)
        return jax.tree.unflatten(jax.tree.structure(shapes), self.walk(jaxpr, jax.tree.leaves(args)))

    def body(self, jaxpr: Any, inputs: Sequence[Value], seen: Callable[[list[Value]], Any] = len) -> Callable[..., Any]:
        """`jaxpr`, walked, as a function of arrays that stand for `inputs`. `seen` is shown its results."""
        dtypes = [None if value.array is None else value.array.dtype for value in inputs]
        inputs = [replace(value, array=None) for value in inputs]

        def body(*arrays: Any) -> list[Any]:
            arrays = tuple(map(_restored, arrays, dtypes))
            with self.watcher.in_body() if self.watcher else contextlib.nullcontext():
                results = self.walk(jaxpr, [replace(value, array=x) for value, x in zip(inputs, arrays, strict=True)])
            seen(results)
            return self.at_boundary([value.array for value in results], opened(jaxpr).outvars)

        return body

    def at_boundary(self, arrays: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        return [cast(x, self._boundary_dtype(var.aval)) for x, var in zip(arrays, variables, strict=True)]

    def walk(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        frame, jaxpr = _Frame(jaxpr, inputs, self.tables), opened(jaxpr)
        last_reader = {var: eqn for eqn in jaxpr.eqns for var in eqn.invars if isinstance(var, core.Var)}
        outputs = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
        for eqn in jaxpr.eqns:
            source = eqn.source_info
            name_stack = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=name_stack), eqn.ctx.manager:
                frame.run(self.at(eqn), eqn)
            for var in eqn.invars:  # run eagerly, a model would otherwise keep every activation
                if isinstance(var, core.Var) and last_reader[var] is eqn and var not in outputs:
                    frame.forget(var)
        return [frame.result(self, var) for var in jaxpr.outvars]

    def at(self, eqn: Any) -> "Walker":
        name_stack, line = str(eqn.source_info.name_stack), callers_line(eqn) or self.line
        site = descend(self.site, name_stack)
        if is_in_stock_norm(eqn):
            site = site.with_role("norm")
        if self.as_written:  # such code often has no scopes, and is mended line by line
            site = replace(site, line=short_line(line))
        return replace(
            self,
            site=site,
            line=line,
            is_backward=(self.is_backward or "transpose(" in name_stack) and RECOMPUTED not in name_stack,
            is_stock=self.is_stock or is_in_library_function(eqn),
            is_recomputed=self.is_recomputed or RECOMPUTED in name_stack,
        )

    def _inside(self, eqn: Any) -> "Walker":
        name = eqn.primitive.name
        if name == "remat2":
            return self
        is_mapped = self.is_mapped or name == SHARD_MAP
        loop, length = self.loop, eqn.params.get("length")
        if loop:
            loop = replace(loop, runs=loop.runs and length and loop.runs * length)
        elif name in LOOPS:
            loop = Loop(length, eqn.params.get("reverse", False), runs=None if is_mapped else 1)
        return replace(self, enclosure=name, loop=loop, is_mapped=is_mapped)

    def step(self, eqn: Any, operands: Sequence[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name in CALLS or (self.watcher and name in DERIVATIVE_RULES) or (self.unrolls and name == "remat2"):
            return self.walk(body_of(eqn), operands)
        if self._takes_in_steps(eqn):
            return STEPPERS[name](self, eqn, operands)
        producers: Sequence[tuple[Operation, ...]] = [()] * len(eqn.outvars)
        if name == "custom_jvp_call":
            arrays = derivatives.custom_jvp(self, eqn, operands)(*(value.array for value in operands))
        elif name == "custom_vjp_call":
            rebuilt = derivatives.custom_vjp(self, eqn, operands)
            arrays = rebuilt(*self.at_boundary([value.array for value in operands], eqn.invars))
        elif name in (*LOOPS, "cond", "remat2"):
            arrays, producers = self._inside(eqn)._rebind(eqn, operands)
        elif name == SHARD_MAP:
            arrays, producers = self._map(eqn, operands)
        else:
            op = self.operation(eqn)
            arrays, producers = list(self.handler(op, operands)), [(op,)] * len(eqn.outvars)
        results = zip(origins.of_results(eqn, operands, self.tables), arrays, producers, strict=True)
        return [replace(value, array=x, producers=made_by) for value, x, made_by in results]

    def mark(self, primitive: str, site: Site, aval: Any, value: Value) -> Value:
        """`value`, once it has been through one of the walker's own operations."""
        op = Operation(site, primitive, [aval], [aval], **self._whence())
        origin = Origin.DATA if value.origin is Origin.SUM else value.origin
        return replace(value, array=self.handler(op, [value])[0], origin=origin, producers=(op,))

    def site_of(self, eqn: Any) -> Site:
        site = with_implied_role(self.site).without_guesses(but=self.guesses)
        if kind_of(eqn.primitive.name) is not Kind.MATMUL:
            return site
        has_batch = eqn.primitive.name == "dot_general" and eqn.params["dimension_numbers"][1][0]
        return site.of_product(has_batch=bool(has_batch))

    def operation(self, eqn: Any) -> Operation:
        name = eqn.primitive.name
        # A linear solve holds jaxprs too, but is as much one operation as a Cholesky factorisation.
        if kind_of(name) is Kind.UNCOVERED and name != "custom_linear_solve" and any(core.jaxprs_in_params(eqn.params)):
            raise InputError(
                f"{name} (in scope {self.site.scope or TOP}) hides its computation, which would stay FP32 "
                "unnoticed. Transform the function inside it instead, or use a plain JAX equivalent."
            )
        operands, results = ([var.aval for var in variables] for variables in (eqn.invars, eqn.outvars))
        return Operation(self.site_of(eqn), name, operands, results, eqn, is_fused=self.is_fused, **self._whence())

    def _whence(self) -> dict[str, Any]:
        """What an operation takes from the place that the walk has reached."""
        names = ("enclosure", "is_backward", "line", "loop", "is_stock", "is_recomputed")
        return {name: getattr(self, name) for name in names}

    def _rebind(self, eqn: Any, operands: Sequence[Value]) -> tuple[list[Any], list[tuple[Operation, ...]]]:
        """The results of a loop, a cond or a remat whose bodies are walked behind their old signatures."""
        carries = origins.carries(eqn) if eqn.primitive.name in LOOPS else {}
        inputs = origins.in_every_pass(eqn, operands, self.tables) if carries else list(operands)
        outcomes: list[list[Value]] = []
        if eqn.primitive.name == "cond":
            bodies = {"branches": tuple(self._retrace(b, inputs[1:], outcomes.append) for b in eqn.params["branches"])}
        elif eqn.primitive.name == "while":
            for_body, carried = eqn.params["cond_nconsts"], len(inputs) - len(eqn.outvars)
            bodies = {
                "cond_jaxpr": self._retrace(
                    eqn.params["cond_jaxpr"], inputs[:for_body] + inputs[carried:], self._leave
                ),
                "body_jaxpr": self._retrace(body_of(eqn), inputs[for_body:], outcomes.append),
            }
        else:
            bodies = {"jaxpr": self._retrace(body_of(eqn), inputs, outcomes.append)}
        self._leave([*pick(operands, list(carries.values())), *pick(outcomes[0], list(carries))])
        arrays = bind(eqn, self.at_boundary([value.array for value in operands], eqn.invars), **bodies)
        for place, values in enumerate(zip(*outcomes, strict=True)):
            if place not in carries and len(dtypes := {value.array.dtype for value in values}) == 1:
                arrays[place] = _restored(arrays[place], dtypes.pop())
        return arrays, [sum((value.producers for value in values), ()) for values in zip(*outcomes, strict=True)]

    def _map(self, eqn: Any, operands: Sequence[Value]) -> tuple[list[Any], list[tuple[Operation, ...]]]:
        """The results of a `shard_map`, which is made anew around its walked body."""
        inside, results = self._inside(eqn), list[Value]()
        if self._is_eager:  # the last sight of whole arrays
            pairs = zip(eqn.invars, operands, strict=True)
            operands = [self.mark(ENTRY, self.site, var.aval, value) for var, value in pairs]
        body = inside.body(body_of(eqn), operands, results.extend)
        options = {name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        mapped = jax.shard_map(
            lambda *shards: tuple(body(*shards)), axis_names=eqn.params["newly_manual_axes"], **options
        )
        if self._is_eager and not self.is_mapped:
            mapped = jit(mapped)
        arrays = mapped(*(jnp.asarray(value.array) for value in operands))
        results = results[: len(arrays)]
        restored = [_restored(x, value.array.dtype) for x, value in zip(arrays, results, strict=True)]
        return restored, [value.producers for value in results]

    def _retrace(self, jaxpr: Any, inputs: Sequence[Value], seen: Callable[[list[Value]], Any]) -> Any:
        avals = [var.aval for var in opened(jaxpr).invars]
        avals = [aval.update(dtype=self._boundary_dtype(aval)) if is_float(aval) else aval for aval in avals]
        retraced = jax.make_jaxpr(self.body(jaxpr, inputs, seen))(*avals)
        if retraced.consts:  # those of the calls that were inlined. Only a call may hold any
            retraced = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(retraced)))(*avals)
        return retraced if isinstance(jaxpr, core.ClosedJaxpr) else retraced.jaxpr

    def _takes_in_steps(self, eqn: Any) -> bool:
        """Inside a `shard_map` no condition is known, and only the length of a scan is."""
        if not self._is_eager or eqn.primitive.name not in STEPPERS:
            return False
        return eqn.params["length"] > 0 if eqn.primitive.name == "scan" else not self.is_mapped

    @property
    def _is_eager(self) -> bool:
        return bool(self.watcher and self.watcher.is_eager)

    def _leave(self, values: Sequence[Value]) -> None:
        if self.watcher:
            self.watcher.leave(values)

    def _boundary_dtype(self, traced: Any) -> Any:
        return self.boundary if (is_float if self.undoes_casts else is_wide_float)(traced) else traced.dtype

    def _as_traced(self, aval: Any) -> Any:
        return aval.update(dtype=FLOAT32) if is_narrow_float(aval) and not self.as_written else aval


def _restored(x: Any, dtype: Any) -> Any:
    """`x` as it was before a boundary widened it. That changes no value, but its cotangents add up in its dtype."""
    return x if dtype is None else cast(x, dtype)


def _is_exact(eqn: Any, literal: float | None, operands: Sequence[Value]) -> bool:
    """Whether a narrow literal is a whole number in arithmetic on masks or counts, as in `1 - mask`."""
    is_whole = literal is not None and literal.is_integer()
    is_counting = eqn.primitive.name in _COMPARISONS or (eqn.primitive.name in ("add", "sub") and literal != 0)
    return is_whole and is_counting and are_constant(operands)


class _Birth(NamedTuple):
    """Where in a kernel a value was made."""

    kernel: Kernel
    site: Site
    walker: Walker


class _Frame:
    """The variables of one jaxpr. A value that is made in a kernel stays unrounded until it is read outside."""

    def __init__(self, jaxpr: Any, inputs: Sequence[Value], tables: Origin) -> None:
        self._values = origins.bound(jaxpr, inputs, tables)
        self._constants = set(opened(jaxpr).constvars)
        self._made_in: dict[Any, _Birth] = {}
        self._crossed: dict[Any, dict[Kernel | None, Value]] = {}  # once for each kernel, where its gradient is summed

    def run(self, walker: Walker, eqn: Any) -> None:
        birth = self._birth(walker, eqn) if walker.finds_kernels else None
        kernel, site = (birth.kernel, birth.site) if birth else (None, walker.site)
        is_new_layer = bool(kernel and kernel.is_linear and kind_of(eqn.primitive.name) is Kind.MATMUL)
        operands = [self._read(walker, var, kernel, site, is_new_layer) for var in eqn.invars]
        # GELU's own constants and their like are rounded once, like any operand, and nothing compounds that.
        for i, var in enumerate(eqn.invars):
            if not self._is_narrowed(var) or _is_exact(eqn, operands[i].literal, operands):
                continue
            if var.aval.shape or not is_in_library_function(eqn):
                operands[i] = walker.mark(CONSTANT, site, var.aval, operands[i])
        inside = replace(walker, finds_kernels=False, is_fused=True) if kernel else walker
        self._values.update(zip(eqn.outvars, inside.step(eqn, operands), strict=True))
        if birth:
            self._made_in.update(dict.fromkeys(eqn.outvars, birth))

    def result(self, walker: Walker, var: Any) -> Value:
        value = self._read(walker, var, None, walker.site)
        return walker.mark(CONSTANT, walker.site, var.aval, value) if self._is_narrowed(var) else value

    def forget(self, var: Any) -> None:
        for table in (self._values, self._made_in, self._crossed):
            table.pop(var, None)

    def _is_narrowed(self, var: Any) -> bool:
        return is_narrow_float(var.aval) and (isinstance(var, core.Literal) or var in self._constants)

    def _read(self, walker: Walker, var: Any, kernel: Kernel | None, site: Site, is_new_layer: bool = False) -> Value:
        """The value of `var`, as a reader in `kernel` and at `site` gets it."""
        if isinstance(var, core.Literal):
            return origins.spelt(var)
        value, birth = self._values[var], self._made_in.get(var)
        home = birth.kernel if birth else None
        if (home == kernel and not is_new_layer) or not is_wide_float(var.aval):
            return value
        crossed = self._crossed.setdefault(var, {})
        if None not in crossed:
            crossed[None] = birth.walker.mark(KERNEL_OUTPUT, birth.site, var.aval, value) if birth else value
        if kernel not in crossed:
            is_scale = value.origin is Origin.CONSTANT and not var.aval.shape  # which a kernel takes in FP32
            crossed[kernel] = value if is_scale else walker.mark(KERNEL_INPUT, site, var.aval, crossed[None])
        return crossed[kernel]

    def _birth(self, walker: Walker, eqn: Any) -> _Birth | None:
        """The kernel that `eqn` belongs to, if any, with the site whose format holds at that kernel's edge."""
        site, kind = walker.site_of(eqn), kind_of(eqn.primitive.name)
        variables = [var for var in eqn.invars if isinstance(var, core.Var)]
        if kind.only_moves:  # it rounds nothing, so it goes with the value that it moves
            stays_wide = variables and all(is_wide_float(var.aval) for var in eqn.outvars)
            return self._made_in.get(variables[0]) if stays_wide else None
        reads_data = kind is Kind.MATMUL or any(self._values[var].origin is not Origin.CONSTANT for var in variables)
        if not (kernel := kernel_of(eqn, site) if reads_data else None):
            return None
        # A product is rounded where it leaves its layer, and no name may widen it there either.
        return _Birth(kernel, site.without_guesses(but=["head"]) if kernel.is_linear else site, walker)
