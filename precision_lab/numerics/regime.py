"""A regime: everything that "FP16" leaves unsaid, as one frozen value."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic
from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from precision_lab.errors import InputError, suggest
from precision_lab.numerics.chips import Chip, get_accumulator
from precision_lab.numerics.conversion import IEEE, Conversion, Overflow, Rounding, Subnormals
from precision_lab.numerics.description import spell_out
from precision_lab.numerics.formats import FP32, FP64, NATIVE, Format, get_format, get_native_format, wider
from precision_lab.numerics.policy import Policy, parse_policy
from precision_lab.numerics.recipes import FP8_ATTENTION, KV_CACHES, Encoding, Recipe
from precision_lab.numerics.rules import AnyFormat, AnyRecipe, AsText, Role, Rule
from precision_lab.numerics.sites import OPTIMIZER, Site
from precision_lab.records import Count, Lowered, Record, refuse_grouped_power
from precision_lab.yaml_files import dump_yaml

FORMAT_VERSION = 1
ROUNDED_EVERY = 16  # terms, by default, in a narrow accumulator

NativeFormat = Annotated[Format, PlainValidator(get_native_format), AsText]
AnyAccumulator = Annotated[Format, PlainValidator(get_accumulator), AsText]


def _sorted_pairs(roles: Any) -> Any:
    return sorted(roles.items()) if isinstance(roles, dict) else roles


def _none_spelt_out(spec: Any) -> Any:
    return None if str(spec).lower() == "none" else spec


KVCache = Annotated[Literal["fp8", "q8_0", "q4_0"] | None, Lowered, BeforeValidator(_none_spelt_out)]

FIRST_SCALE, PERIOD, FACTOR, FLOOR = 2.0**16, 2000, 2.0, 1.0  # of a dynamic loss scale


class Scaling(Record):
    """How the loss is scaled in training. Written as `none`, `dynamic`, a number, or a mapping."""

    kind: Literal["none", "static", "dynamic"] = "dynamic"
    initial: Annotated[float, BeforeValidator(refuse_grouped_power)] = Field(default=FIRST_SCALE, gt=0)
    period: int = Field(default=PERIOD, gt=0)
    factor: float = Field(default=FACTOR, gt=1)
    floor: float = Field(default=FLOOR, gt=0)

    @staticmethod
    def expand(spec: Any) -> Any:
        if spec is None or (isinstance(spec, str) and spec.isalpha()):
            return {"kind": str(spec).lower()}
        return {"kind": "static", "initial": spec} if isinstance(spec, str | int | float) else spec

    def abridge(self) -> Any:
        if self.kind == "static":
            return self.initial
        return self.kind if self.kind == "none" or self == Scaling(kind="dynamic") else self.model_dump()

    def __str__(self) -> str:
        return "no loss scale" if self.kind == "none" else f"{self.kind} loss scale ({self.initial:,g})"


class Decision(NamedTuple):
    """The format of an operation, and the rule or the role that gives it. None stands for the compute format."""

    format: Format
    source: Rule | str | None

    @property
    def is_by_rule(self) -> bool:
        return isinstance(self.source, Rule)

    @property
    def reason(self) -> str:
        if self.source is None:
            return "compute"
        return f"rule {self.source}" if self.is_by_rule else f"role {self.source}"


class Regime(Record):
    """The format of every operation, and of everything that training stores.

    An operation takes the format of the first of `rules` that matches it, or else of its innermost
    role in `roles`, or else the policy's compute format. Position arithmetic has FP32 in place of
    that last. `roles` are defaults and may go unused; a rule that matches nothing is an error.
    `recipe` goes to every linear layer but the head and routers, `attention` to attention's two products, and
    `kv_cache` to its keys and values, each unless a rule matches there. If `fused`,
    attention, each activation and each linear layer computes in FP32, and those formats hold only at its edges.
    If `as_written`, a function keeps its own dtypes and casts, but for those that a rule widens to FP32.
    If `applied`, it is run by `autocast` or `apply_to_torch`, even where it looks like a model that was merely cast.
    """

    name: str = Field(min_length=1)
    policy: Annotated[Policy, PlainValidator(lambda spec: parse_policy(str(spec))), AsText]
    accumulator: AnyAccumulator = FP32
    accumulate_every: int = Field(default=ROUNDED_EVERY, gt=0)
    promote_every: Annotated[Count | None, BeforeValidator(_none_spelt_out)] = None
    roles: Annotated[
        tuple[tuple[Role, AnyFormat], ...],
        BeforeValidator(_sorted_pairs),
        PlainSerializer(lambda pairs: {role: str(fmt) for role, fmt in pairs}),
    ] = ()
    recipe: Annotated[AnyRecipe | None, BeforeValidator(_none_spelt_out)] = None
    attention: Annotated[Literal["fp8"] | None, Lowered, BeforeValidator(_none_spelt_out)] = None
    kv_cache: KVCache = None
    rules: tuple[Rule, ...] = ()
    fused: bool = False
    rounding: Annotated[Rounding, Lowered] = "nearest"
    overflow: Annotated[Overflow, Lowered] = "format"
    subnormals: Annotated[Subnormals, Lowered] = "keep"
    matmul_precision: Annotated[Literal["highest", "default"], Lowered] = "highest"
    loss_scale: Annotated[Scaling, BeforeValidator(Scaling.expand), PlainSerializer(Scaling.abridge)] = Scaling(
        kind="none"
    )
    optimizer_state: NativeFormat = FP32
    update_rounding: Annotated[Literal[Rounding, "kahan"], Lowered] = "nearest"
    as_written: bool = False
    applied: bool = False
    widened_lines: tuple[str, ...] = ()  # a fix's record of the caller's lines that its rules took in

    @pydantic.field_validator("rounding")
    @classmethod
    def _needs_no_key(cls, rounding: Rounding) -> Rounding:
        if rounding == "stochastic":
            raise InputError("A forward pass has no random key. For training, set `update_rounding: stochastic`.")
        return rounding

    @pydantic.field_validator("promote_every", mode="before")
    @classmethod
    def _is_no_switch(cls, terms: Any) -> Any:
        if isinstance(terms, bool):
            raise InputError("Give a number of terms, such as 128, or none.")
        return terms

    @pydantic.model_validator(mode="after")
    def _has_updates_to_round(self) -> Self:
        if self.update_rounding != "nearest" and min(self.param_format.bits, self.optimizer_state.bits) >= 32:
            raise InputError("update_rounding needs 16-bit weights or optimizer state, as in `base: bf16_naive`.")
        if self.update_rounding == "kahan" and self.param_format.bits >= 32:
            raise InputError("Kahan summation is for 16-bit weights, as in `base: bf16_naive`.")
        return self

    @pydantic.model_validator(mode="after")
    def _has_a_sum_to_promote(self) -> Self:
        if self.promote_every and not self.chip:
            raise InputError("promote_every goes with a tensor core's accumulator, as in `accumulator: h100`.")
        if self.chip and self.accumulate_every != ROUNDED_EVERY:
            raise InputError(f"accumulate_every is for a narrow format. For {self.chip}, did you mean promote_every?")
        return self

    @pydantic.model_validator(mode="after")
    def _only_widens_what_is_written(self) -> Self:
        if self.as_written and (self.formats != {FP32} or self.recipes or self.fused):
            raise InputError("as_written keeps a function's own dtypes. It takes `base: fp32`, and rules for fp32.")
        if not self.as_written and any(rule.line for rule in self.rules):
            raise InputError("A rule can name a line only in a regime that has `as_written: true`.")
        return self

    @property
    def conversion(self) -> Conversion:
        """How values enter each format that is narrower than FP32."""
        return Conversion(self.rounding, self.overflow, self.subnormals)

    @property
    def recipes(self) -> frozenset[Recipe]:
        by_field = [self.recipe, self.attention and FP8_ATTENTION, self.kv_cache and KV_CACHES[self.kv_cache]]
        return frozenset(filter(None, [*by_field, *(rule.recipe for rule in self.rules)]))

    @property
    def quantises_weights(self) -> bool:
        return any(recipe.weights for recipe in self.recipes - {FP8_ATTENTION})

    def with_cache(self, kv_cache: str | None) -> Self:
        """Under the same name. None changes nothing."""
        if kv_cache and self.kv_cache not in (None, kv_cache):
            raise InputError(f"kv_cache={kv_cache} clashes with the {self.kv_cache} cache of {self.name}. Keep one.")
        return self.model_copy(update={"kv_cache": kv_cache}) if kv_cache else self

    @property
    def chip(self) -> Chip | None:
        """The one whose tensor cores add its narrow products, if it names one."""
        return self.accumulator if isinstance(self.accumulator, Chip) else None

    @property
    def is_emulated(self) -> bool:
        """Whether any of it is worked out in FP32 and integers, and not left to the device's own types."""
        return self.is_emulated_with(native_fp8=False)

    def is_emulated_with(self, *, native_fp8: bool) -> bool:
        """`is_emulated`, on a device that has FP8 products or lacks them."""
        has_kernels = all(native_fp8 and suits for suits in self._recipes_suit_fp8())
        is_native = self.formats <= set(NATIVE) and self.accumulator in (FP32, FP64) and has_kernels
        return not is_native or self.fused or self.conversion != IEEE or self.update_rounding != "nearest"

    @property
    def can_use_fp8_products(self) -> bool:
        return any(self._recipes_suit_fp8())

    def suits_fp8_products(self, recipe: Recipe) -> bool:
        return recipe.suits_fp8_products and self.accumulator == FP32

    def _recipes_suit_fp8(self) -> Iterator[bool]:
        """For each use of a recipe. Weights alone and a KV cache are stored narrow, and multiplied wide."""
        if self.recipe:
            yield self.suits_fp8_products(self.recipe)
        if self.attention or self.kv_cache:
            yield False
        for rule in self.rules:
            if rule.recipe:
                yield self.suits_fp8_products(rule.recipe) and not rule.operands and rule.role != "kv_cache"

    @property
    def param_format(self) -> Format:
        return get_format(self.policy.param_dtype)

    @property
    def compute_format(self) -> Format:
        return get_format(self.policy.compute_dtype)

    @property
    def output_format(self) -> Format:
        return get_format(self.policy.output_dtype)

    @property
    def formats(self) -> frozenset[Format]:
        """Every format in which the forward pass may compute. Those inside recipes are not among them."""
        named = [fmt for _, fmt in self.roles] + [rule.format for rule in self.rules if rule.format]
        of_sums = FP32 if self.chip else self.accumulator
        of_policy = [self.param_format, self.compute_format, self.output_format]
        return frozenset([*of_policy, of_sums, self.exact_format, *named])

    @property
    def needs_x64(self) -> bool:
        return FP64 in self.formats

    @property
    def exact_format(self) -> Format:
        """The format of arithmetic that is kept out of the experiment: positions and constants."""
        return wider(self.compute_format, FP32)

    @property
    def wide_format(self) -> Format:
        """What a part is promoted to by default. Where a recipe rounds only weights, that is to leave it out."""
        is_weight_only = any(not recipe.activations for recipe in self.recipes)
        return self.compute_format if is_weight_only and self.compute_format.bits < 32 else FP32

    def decide(self, site: Site) -> Decision:
        for rule in self.rules:
            if rule.format and rule.matches(site):
                return Decision(rule.format, rule)
        defaults = dict(self.roles)
        if site.guard:
            return Decision(defaults.get(site.guard, self.exact_format), site.guard)
        for role in site.roles:
            if role in defaults:
                return Decision(defaults[role], role)
        return Decision(self.compute_format, None)

    def recipe_at(self, site: Site) -> Recipe | None:
        """How a product's operands, or the KV cache, are scaled and rounded at `site`, if they are."""
        for rule in self.rules:
            if rule.matches(site):
                return rule.recipe_at(site)
        if self.kv_cache and site.guard == "kv_cache":
            return KV_CACHES[self.kv_cache]
        if self.attention and _is_attention(site):
            return FP8_ATTENTION
        return self.recipe if _takes_recipe(site) else None

    def weight_encoding(self, site: Site) -> Encoding | None:
        """How the weights of a product at `site` are quantised, if they are."""
        return recipe.weights if (recipe := self.recipe_at(site)) else None

    def accumulates_narrowly(self, fmt: Format) -> bool:
        """Whether sums and products in `fmt` round as they go."""
        return max(fmt.bits, self.accumulator.bits) < 32

    def leaves_sums_wide(self, fmt: Format) -> bool:
        """Whether a sum in `fmt` keeps its total in a wider accumulator."""
        return fmt.bits < self.accumulator.bits and not self.accumulates_narrowly(fmt)

    def overrides_casts(self, site: Site) -> bool:
        """Whether the function's own narrow types give way to FP32 at `site`."""
        return self.as_written and any(rule.matches(site) for rule in self.rules)

    def narrows(self, site: Site) -> bool:
        return self.decide(site).format.bits < 32 or self.recipe_at(site) is not None

    def check_rules(self, sites: Collection[Site], already_wide: Collection[Site] = ()) -> None:
        """Raises for a rule that matches none of `sites`: it would measure something else in silence.

        A rule for FP32 may also spell out what is `already_wide`, so that this no longer rests on a guess.
        """
        if self.recipe and not any(map(_takes_recipe, sites)):
            raise InputError(
                f"Regime {self.name!r}: there is no linear layer, but for a head, to take its recipe. "
                f"Name the products in a rule, such as {{role: matmul, recipe: {self.recipe}}} on `base: bf16`."
            )
        if self.attention and not any(_is_attention(site) and "scores" not in site.roles for site in sites):
            raise InputError(
                f"Regime {self.name!r}: there is no attention with both its products to run in FP8. They are known by "
                "their batch axes, such as the heads. For a single head, put each in pl.scope(role='matmul')."
            )
        if self.kv_cache and not any(site.guard == "kv_cache" for site in sites):
            raise InputError(
                f"Regime {self.name!r}: there is no KV cache to hold in {self.kv_cache}. "
                "A checkpoint with causal attention has one. For a function of your own, try fp8_attention."
            )
        has_optimizer = any(site.guard == OPTIMIZER for site in sites)
        for rule in self.rules:
            if rule.role == OPTIMIZER and not has_optimizer:  # like a loss scale, it waits until there is one
                continue
            if any(map(rule.matches, [*sites, *already_wide] if rule.format == FP32 else sites)):
                continue
            in_scope = [site for site in sites if site.lies_in(rule.scope or "*")]
            if rule.line:
                hint = "That line has no narrow types. If the code has changed, find the fix again."
            elif rule.scope and not in_scope:
                hint = _suggest_scope(rule.scope, sites)
            else:
                roles = sorted({role for site in in_scope for role in site.roles})
                hint = f"The roles there are: {', '.join(roles) or 'none'}."
                hint += " A rule must name the role positions to change it." if "positions" in roles else ""
                hint += " A recipe needs a matrix product, or the KV cache." if rule.recipe else ""
            raise InputError(f"Regime {self.name!r}: the rule '{rule}' matches no operation. {hint}")

    def describe(self, *, native_fp8: bool | None = None, training: bool | None = None) -> str:
        """The regime spelt out on one line, for any device unless it is known whether that has FP8 products.

        Unless `training` decides, it speaks of training only if the regime has a setting for that.
        """
        if training is None:
            training = (self.loss_scale.kind, self.optimizer_state, self.update_rounding) != ("none", FP32, "nearest")
        return spell_out(self, native_fp8=native_fp8, training=training)

    def __str__(self) -> str:
        return f"{self.name}: {self.describe()}"

    def to_dict(self) -> dict[str, Any]:
        # These are left out where they say nothing, so that such a regime is stored as format 1 always had it.
        unused = {name for name in ("fused", "as_written", "applied", "widened_lines") if not getattr(self, name)}
        return self.model_dump(mode="json", exclude_none=True, exclude=unused)

    def to_yaml(self) -> str:
        """The text of a regime file that reads back as this regime."""
        return dump_yaml({"format_version": FORMAT_VERSION, **self.to_dict()})


def _takes_recipe(site: Site) -> bool:
    return {"linear", "matmul"} <= set(site.roles) and not {"head", "router"} & set(site.roles)


def _is_attention(site: Site) -> bool:
    """Whether it is a product of two activations. Those with weights have the role linear."""
    return "matmul" in site.roles and set(site.roles) <= {"matmul", "scores", "softmax"}


def _suggest_scope(glob: str, sites: Collection[Site]) -> str:
    scopes = sorted({scope for site in sites for scope in site.lineage if scope})
    if not scopes:
        return "The function has no scopes; name its parts with precision_lab.scope."
    if "*" in glob:  # answer a glob with a glob
        scopes = sorted({".".join("*" if p.isdigit() else p for p in scope.split(".")) for scope in scopes})
    return suggest(glob, scopes)
