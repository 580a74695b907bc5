"""A checkpoint's tensors, as the search sees them: what each would cause and cost, and the rules that name them."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import Site
from precision_lab.subjects.parts import in_layers
from precision_lab.subjects.subject import Subject


class Piece(NamedTuple):
    """A part, or where it is a kind of tensor, the one of that kind at `site`."""

    part: Rule
    site: Site | None = None


def score_pieces(subject: Subject, base: Regime, parts: Sequence[Rule], narrow: Sequence[Site]) -> dict[Piece, float]:
    """The estimated error of each tensor, for those `parts` whose tensors all have one.

    A router has none, as no gradient shows a change of experts.
    """
    products = [site for site in narrow if {"linear", "matmul"} <= set(site.roles) and "router" not in site.roles]
    kinds = {part: list(filter(part.matches, products)) for part in parts if part.role in (None, "head")}
    by_scope = subject.tensor_errors(base) if any(kinds.values()) else {}
    return {
        Piece(part, site): nan_as_worst(by_scope[site.scope])
        for part, sites in kinds.items()
        if all(site.scope in by_scope for site in sites)
        for site in sites
    }


def price_of(subject: Subject, base: Regime, piece: Piece) -> float:
    if piece.site is None:
        return subject.price(piece.part)
    costs = subject.costs()
    counts = costs.weights if base.quantises_weights else costs.flops  # they differ for experts
    return counts[piece.site] / counts.total()


def rules_for(subject: Subject, chosen: Collection[Piece], among: Collection[Piece]) -> list[Rule]:
    """One for each part of the `chosen`. It lists their layers, unless they are all that the part has `among` these."""

    def layers(part: Rule, pieces: Iterable[Piece]) -> set[int]:
        sites = (piece.site for piece in pieces if piece.part == part and piece.site)
        return {number for site in sites if (number := subject.layer_of(site.scope).number) is not None}

    def rule(part: Rule) -> Rule:
        return part if layers(part, chosen) == layers(part, among) else in_layers(part, layers(part, chosen))

    return list(map(rule, dict.fromkeys(piece.part for piece in among if piece in chosen)))
