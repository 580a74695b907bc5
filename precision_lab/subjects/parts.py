"""The parts of a subject that a rule can name, and regimes with some of them promoted."""

import functools
import glob
from collections.abc import Callable, Collection, Iterable, Sequence

from precision_lab.numerics.formats import FP32, Format
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import ITSELF, OPTIMIZER, InLayer, Site
from precision_lab.subjects.subject import Measure, Subject

_TOO_BROAD = ("matmul", "linear", "experts")
_FEW_SCOPES = 16  # so many are tried one by one, where each trial is a compilation


def parts_to_try(subject: Subject, narrow: Sequence[Site], sites: Sequence[Site]) -> list[Rule]:
    """Rules that promote all of `narrow`: by scope, or where those are many, by role and across layers."""
    across_layers = subject.is_staged or len({site.scope for site in narrow}) > _FEW_SCOPES
    return parts_of(narrow, sites, functools.cache(subject.layer_of) if across_layers else None)


def lines_to_try(written: Sequence[Site]) -> list[Rule]:
    """A rule for each line that has narrow types of its own, or for each scope that has no line of the caller's."""
    scopes: dict[str, set[str]] = {}
    for site in written:
        scopes.setdefault(site.line, set()).add(site.scope)

    def rule(line: str) -> Rule:
        scope, *others = scopes[line]
        if all(site.guard == OPTIMIZER for site in written if site.line == line):
            return Rule(line=line, role=OPTIMIZER, format=FP32)
        return Rule(line=line, scope=None if others else glob.escape(scope) or None, format=FP32)

    return [*map(rule, filter(None, scopes)), *parts_of([site for site in written if not site.line], written)]


def parts_of(
    narrow: Sequence[Site], sites: Sequence[Site], layer_of: Callable[[str], InLayer] | None = None
) -> list[Rule]:
    """A rule for each scope of `narrow`, which leaves alone the other `sites`' scopes, those below its own too.

    With `layer_of`, a rule holds in all layers, and is for a role where there is one.
    """

    def part(site: Site) -> tuple[str | None, str | None]:
        role = next((role for role in site.roles if role not in _TOO_BROAD), None) if layer_of else None
        scope = glob.escape(site.scope)
        if site.guard or role:
            return site.guard or role, None if layer_of or not scope else scope
        before, number, after = layer_of(site.scope) if layer_of else InLayer(site.scope)
        return None, InLayer(glob.escape(before), number, glob.escape(after)).with_numbers("*")

    rules = []
    for role, scope in dict.fromkeys(map(part, narrow)):
        others = (site for site in sites if part(site) != (role, scope) and not part(site)[0])
        if not role and (not scope or any(site.lies_in(scope) for site in others)):
            scope = f"{scope}{ITSELF}"
        rules.append(Rule(role=role, scope=scope, format=FP32))
    return rules


def promoted(regime: Regime, parts: Iterable[Rule], to: Format = FP32) -> Regime:
    rules = sorted((part.model_copy(update={"format": to}) for part in parts), key=str)
    return regime.model_copy(update={"rules": (*rules, *regime.rules)})


def in_layers(part: Rule, layers: Collection[int]) -> Rule:
    """A part that has `*` for its layer's number, in just those layers."""
    listed = ",".join(map(str, sorted(layers)))
    return part.model_copy(
        update={"scope": str(part.scope).replace("*", f"{{{listed}}}" if len(layers) > 1 else listed)}
    )


def errors_caused(
    regime: Regime, parts: Sequence[Rule], measure: Measure, of: Sequence[Rule] | None = None
) -> dict[Rule, float]:
    """The KL of each of `parts`, or of each `of` them, when it alone is narrow.

    Promoting one part at a time would show nothing behind a NaN, and little behind one large error.
    """
    asked = parts if of is None else of
    alone = [promoted(regime, [other for other in parts if other != part]) for part in asked]
    return dict(zip(asked, measure(alone), strict=True))
