"""The one search: the cheapest parts of a subject to promote, so that a regime meets the budget.

Probes say which parts overflow, and a backward pass scores a checkpoint's tensors. Both only suggest what to try:
whatever the search returns, it has measured.
"""

import functools
import glob
import math
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from precision_lab.analysis.budgets import BROKEN_KL, HEADROOM
from precision_lab.analysis.knapsack import cheap_cover
from precision_lab.analysis.ranges import COLUMNS, operations
from precision_lab.analysis.verdicts import near_ceiling
from precision_lab.numerics.formats import Format
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import Site
from precision_lab.progress import announce
from precision_lab.questions.allowances import AIM, Attempt, belie_the_scores, next_allowance
from precision_lab.questions.tensors import Piece, price_of, rules_for, score_pieces
from precision_lab.streaming.headroom import can_overflow
from precision_lab.subjects.causes.by_part import sites_of
from precision_lab.subjects.parts import errors_caused, in_layers, lines_to_try, parts_to_try, promoted
from precision_lab.subjects.subject import Measure, Subject

_MOST_CHUNKS = 8
_TIGHT = ["scope", "op", "format", "peak", "headroom"]


def is_coarser(regime: Regime, site: Site, than: Format) -> bool:
    """Whether an operation at `site` would keep more digits in the format `than`."""
    recipe = regime.recipe_at(site)
    encoded = [each.format for each in (recipe.weights, recipe.activations) if each] if recipe else []
    formats = [regime.decide(site).format, *encoded]
    return any(not isinstance(fmt, Format) or fmt.mantissa_bits < than.mantissa_bits for fmt in formats)


class Search:
    """For the parts of `base` that meet the subject's budget once they are promoted `to` a format, at the least price.

    `measure` takes the place of the subject's own errors.
    """

    def __init__(self, subject: Subject, base: Regime, to: Format, measure: Measure | None = None) -> None:
        self.subject, self.base, self.to = subject, base, to
        self.budget, self.price = subject.limits.budget, functools.cache(subject.price)
        self._measure, survey = measure or subject.errors, subject.survey(base)
        self.sites = list(survey.written if base.as_written else survey.sites)
        self._narrow = list(filter(base.narrows, self.sites))
        self.parts = lines_to_try(self.sites) if base.as_written else parts_to_try(subject, self._narrow, self.sites)
        self._coarse = [site for site in self.sites if base.as_written or is_coarser(base, site, to)]
        self._may_overflow = can_overflow(base) or can_overflow(promoted(base, self.parts, to)) or bool(survey.written)
        self._tried: set[Regime] = set()
        self._near_ceiling = functools.cache(self._probe)

    def cheapest(self, is_costly: Callable[[Rule], bool] = lambda part: True) -> list[Rule]:
        """Parts that meet the budget, the costly ones in as few layers as will do; or else the best on the way."""
        self.near_the_ceiling([])  # first, as a probed pass takes the most memory
        if self.error([]) <= self.budget:
            return []
        if (suspects := self._overflowing()) and self.error(suspects) <= self.budget:
            return self._trimmed(suspects, is_costly)
        by_scores, attempts = self._tensor_by_tensor(is_costly) if self.scores else ([], [])
        if by_scores and not belie_the_scores(attempts, self.budget):
            return by_scores
        if self.scores:  # from here on every part is measured, and no figure rests on a score
            self.scores = {}
            del self.caused
        by_trials = self._trimmed(self._gathered(), is_costly)
        if by_scores and (self.error(by_trials) > self.budget or self._total(by_scores) < self._total(by_trials)):
            return by_scores
        return by_trials

    def error(self, parts: Iterable[Rule]) -> float:
        regime = promoted(self.base, parts, self.to)
        if regime not in self._tried:
            self._tried.add(regime)
            announce(f"trial {len(self._tried)} of the search")
        return self._measure([regime])[0]

    def fixed(self, parts: Iterable[Rule]) -> Regime:
        return promoted(self.base, parts, self.to).model_copy(update={"name": f"{self.base.name}_fixed"})

    def near_the_ceiling(self, parts: Iterable[Rule]) -> pd.DataFrame:
        """The operations, tightest first, that other inputs could well overflow even with `parts` promoted."""
        return self._near_ceiling(self.fixed(parts))[_TIGHT].reset_index(drop=True)

    @functools.cached_property
    def scores(self) -> dict[Piece, float]:
        """The estimated error of each tensor that promoting could help. A function has none."""
        return score_pieces(self.subject, self.base, self._helpful, self._narrow)

    @functools.cached_property
    def caused(self) -> dict[Rule, float]:
        """The error of each part that promoting could help, with it alone narrow. For tensors, their scores' sum."""
        scored: dict[Rule, float] = {}
        for piece, score in self.scores.items():
            scored[piece.part] = scored.get(piece.part, 0) + score
        others = [part for part in self._helpful if part not in scored]
        announce(f"measuring {len(others)} parts, each alone")
        found = scored | errors_caused(self.base, self.parts, self._measure, of=others)
        return {part: found[part] for part in self._helpful}

    @functools.cached_property
    def _helpful(self) -> list[Rule]:
        return [part for part in self.parts if self._may_overflow or self._gains_digits(part)]

    def _total(self, parts: Iterable[Rule]) -> float:
        return sum(map(self.price, parts))

    def _gains_digits(self, part: Rule) -> bool:
        return any(map(part.matches, self._coarse))

    @functools.cached_property
    def _at_risk(self) -> set[str]:
        """The scopes that are near their ceiling. They stay promoted, whether or not this text needs it."""
        return set(self.near_the_ceiling([]).scope)

    def _probe(self, regime: Regime) -> pd.DataFrame:
        """The operations near their ceiling. No probe is run where every format has FP32's range."""
        if not self._may_overflow:
            return pd.DataFrame(columns=COLUMNS)
        ranges = self.subject.fp32_ranges(self.base)
        return near_ceiling(operations(ranges, ranges.under(regime)), HEADROOM)

    def _overflowing(self) -> list[Rule]:
        """The parts that hold a value beyond their format's range, if the base is broken."""
        if self.base.as_written or self.error([]) < BROKEN_KL:
            return []
        table = self._near_ceiling(self.fixed([]))
        rows = table[table.headroom < 1].drop_duplicates(["scope", "roles"])
        sites = [site for _, row in rows.iterrows() for site in sites_of(row, self._narrow)]
        return [part for part in self.parts if any(map(part.matches, sites))]

    def _tensor_by_tensor(self, is_costly: Callable[[Rule], bool]) -> tuple[list[Rule], list[Attempt]]:
        """The rules, which are none if the scores lead to no fix, and the attempts on the way."""
        kinds = {piece.part for piece in self.scores}
        unscored = [part for part in self.caused if part not in kinds]
        errors = self.scores | {Piece(part): self.caused[part] for part in unscored}
        overflowing = {piece.part for piece, error in errors.items() if math.isinf(error)}
        needed = {
            piece
            for piece, error in errors.items()
            if math.isinf(error) or (piece.part in overflowing and piece.site and piece.site.scope in self._at_risk)
        }
        optional = {
            piece: error
            for piece, error in errors.items()
            if piece not in needed and (error >= BROKEN_KL or self._gains_digits(piece.part))
        }
        prices = {piece: price_of(self.subject, self.base, piece) for piece in optional}

        def attempt(allowance: float) -> Attempt:
            chosen = cheap_cover(optional, prices, allowance)
            left = sum(error for piece, error in optional.items() if piece not in chosen)
            rules = rules_for(self.subject, needed | chosen, among=errors)
            return Attempt(rules, sum(map(prices.__getitem__, chosen)), left, self.error(rules))

        attempts = [attempt(math.inf)]
        while (allowance := next_allowance(attempts, self.budget)) is not None:
            attempts.append(attempt(allowance))
        for target in (AIM * self.budget, self.budget):
            if within := [each for each in attempts if each.error <= target]:
                rules = self._pruned(min(within, key=lambda each: each.price).rules, target, among=unscored)
                for part in [part for part in rules if part in unscored and is_costly(part)]:
                    rules = self._confined(rules, part, target)
                return rules, attempts
        return [], attempts

    def _gathered(self) -> list[Rule]:
        """Adds parts, most error for their price first, until the budget holds; or else the best on the way."""
        caused = self.caused
        order = sorted(caused, key=lambda part: -caused[part] / self.price(part))
        # What gains no digits, as FP16 does not from BF16, can only gain range.
        order = [part for part in order if caused[part] >= BROKEN_KL or self._gains_digits(part)]
        tried: list[list[Rule]] = [[]]
        for count in range(1, len(order) + 1):
            if sum(caused[part] for part in order[count:]) <= 2 * self.budget:  # errors roughly add up
                tried.append(order[:count])
                if self.error(tried[-1]) <= self.budget:
                    break
        return min(tried, key=self.error)

    def _trimmed(self, parts: Sequence[Rule], is_costly: Callable[[Rule], bool]) -> list[Rule]:
        """Only the parts that the budget needs, and the costly ones only in the layers that need them."""
        chosen = self._pruned(parts, self.budget, among=parts)
        target = self.budget / 2  # the rest is kept for text that is not seen
        if self.error(chosen) <= target:
            for part in list(filter(is_costly, chosen)):
                chosen = self._confined(chosen, part, target)
        # A confined rule seldom makes another needless. For a checkpoint, that is not worth more passes.
        return chosen if self.subject.is_staged else self._pruned(chosen, self.budget, among=chosen)

    def _pruned(self, parts: Sequence[Rule], target: float, among: Collection[Rule]) -> list[Rule]:
        """Drops those of `parts` that are `among` these, dearest first, until each that is left is needed."""
        target = max(target, self.error(parts))
        for part in sorted((part for part in parts if part in among), key=self.price, reverse=True):
            if self.error(rest := [other for other in parts if other != part]) <= target:
                return self._pruned(rest, target, among)
        return list(parts)

    def _confined(self, parts: Sequence[Rule], part: Rule, target: float) -> list[Rule]:
        """With `part` in just the layers that need it for an error within `target`."""
        matched = list(filter(part.matches, self.sites))
        is_cache = part.role == "kv_cache"
        if "*" not in (pattern := part.scope or (self._in_every_layer(matched) if is_cache else "")):
            return list(parts)
        scopes = {n: site.scope for site in matched if (n := self.subject.layer_of(site.scope).number) is not None}
        at_risk = {n for n, scope in scopes.items() if scope in self._at_risk}

        def only(layers: set[int]) -> list[Rule]:
            confined = in_layers(part.model_copy(update={"scope": pattern}), layers)
            return [confined if other == part and len(layers) < len(scopes) else other for other in parts]

        def thinned(layers: set[int]) -> set[int]:
            kept, spare = layers, sorted(layers - at_risk)
            for chunk in np.array_split(spare, _MOST_CHUNKS):
                if (fewer := kept - set(chunk)) and self.error(only(fewer)) <= target:
                    kept = fewer
            # Each layer's cache costs memory for every token, so the chunks that stay are cut finer.
            return thinned(kept) if is_cache and kept != layers and len(spare) > _MOST_CHUNKS else kept

        if at_risk and self.error(only(at_risk)) <= target:
            return only(at_risk)
        return only(thinned(set(scopes)))

    def _in_every_layer(self, sites: Sequence[Site]) -> str:
        """A scope that takes in all of `sites`, with `*` for the layer's number. Empty if they share no stack."""
        places = {self.subject.layer_of(site.scope) for site in sites}
        stacks = {place.before for place in places}
        is_one_stack = len(stacks) == 1 and all(place.number is not None for place in places)
        return f"{glob.escape(stacks.pop())}*" if is_one_stack else ""
