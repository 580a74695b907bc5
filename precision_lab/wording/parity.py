"""What `parity` found, in sentences."""

import math
from collections.abc import Sequence

from precision_lab.numerics.regime import Regime
from precision_lab.questions.parity.constants import Array
from precision_lab.questions.parity.differences import (
    Difference,
    Factor,
    LoneWeight,
    OtherNumber,
    OtherPadding,
    OtherTable,
    Reordered,
    Shifted,
    Transposed,
)
from precision_lab.questions.parity.saved import SavedParity
from precision_lab.questions.parity.traced import Account, Parity, Parting
from precision_lab.report.numbers import count_of, scientific
from precision_lab.transforms.steps import INPUT, Place
from precision_lab.wording.verdicts import in_words

_NOTICEABLE = 1e-5  # an allowance under which a bug that matters could hide
_MOST_NAMED = 3


def about_parity(found: Parity) -> list[str]:
    sides = {"candidate": found.candidate, "reference": found.reference}
    findings = [_about_gaps(found)]
    if not found.is_explained:
        findings += [
            _about_parting("candidate", found.candidate.parting),
            _about_parting("reference", found.reference.parting),
            _about_difference(found.difference),
        ]
    findings.append(_about_narrowed(sides, found))
    findings.append(_about_allowance(sides, found))
    for side, account in sides.items():
        if account.unpaired:
            findings.append(f"Only the {side} returns {_some(account.unpaired)}, which was not compared.")
    return list(filter(None, [*findings, in_words(found.padding.remarks())]))


def about_saved(found: SavedParity, regime: Regime) -> list[str]:
    wrong = next((row for row in found.rows if row.name == found.first), None)
    if found.is_explained:
        ratio = max((row.gap / row.expected_gap for row in found.rows), default=0.0)
        findings = [
            f"The gap is explained by {regime.name}. Of {count_of(len(found.rows), 'tensor')} that the reference has "
            f"too, the worst is {ratio:.2g} times as far from it as {regime.name} is expected to be."
        ]
    elif wrong:
        findings = [
            f"The gap is unexplained. The first tensor that {regime.name} cannot explain is {wrong.name}. It lies "
            f"{scientific(wrong.gap)} from the reference's {_located(wrong.reference)}, where "
            f"{scientific(wrong.expected_gap)} is expected."
        ]
        if found.last:
            findings.append(f"The last before it that agrees is {found.last}.")
    else:
        findings = [
            f"The gap is unexplained. {found.first} has the size of some of the reference's values, but matches none "
            "of them. Either the two part there, or it is a value that the reference does not compute."
        ]
        if not found.has_output:
            findings.append("No saved tensor matches an output of the reference. If you saved none, add them to tell.")
    if found.has_narrow_tables:
        findings.append(
            "The tensors fit a run whose buffers were cast too, as module.to(dtype) casts RoPE's rates. "
            "They were held against the reference with such buffers."
        )
    if others := [name for name in found.unmatched if name != found.first]:
        findings.append(f"No value of the reference matches {_some(others)}.")
    if found.is_explained and not found.has_output:
        findings.append("No output of the reference is among them, so what follows the deepest was not checked.")
    return list(filter(None, [*findings, in_words(found.padding.remarks())]))


def _about_gaps(found: Parity) -> str:
    as_run = "one of them is not finite" if math.isnan(found.gap) else f"they differ by {scientific(found.gap)}"
    left = "one is not finite" if math.isnan(found.gap_without_rounding) else scientific(found.gap_without_rounding)
    if found.is_explained:
        return f"The gap is explained by rounding. As the two run, {as_run}. With rounding taken out, {left} is left."
    return (
        f"The gap is unexplained: the two compute different things. As they run, {as_run}. With rounding taken out, "
        f"{left if math.isnan(found.gap_without_rounding) else f'{left} is left'}."
    )


def _about_parting(side: str, parting: Parting) -> str:
    if not parting.first:
        return ""
    if parting.first.op == INPUT:
        return f"The {side} parts from the other right after its input."
    if parting.last is parting.first:  # two values may be made by like operations of one line
        return f"The {side} parts from the other after {_located(parting.first)}, the last value that agrees."
    before = f"The last value before that to agree is {_located(parting.last)}." if parting.last else ""
    return in_words([f"The {side} parts from the other in {_located(parting.first)}.", before])


def _about_difference(difference: Difference | None) -> str:
    match difference:
        case OtherNumber(candidate, reference):
            return f"There the candidate has the number {candidate:.6g}, and the reference has {reference:.6g}."
        case Factor(factor):
            return f"There the candidate's values are {factor:.6g} times the reference's."
        case LoneWeight(is_the_references, shape):
            holder, other = ("reference", "candidate") if is_the_references else ("candidate", "reference")
            return f"There the {holder} applies an array of shape {shape} that the {other} has nowhere."
        case OtherPadding(candidate, reference):
            return f"There the candidate pads by {candidate}, and the reference by {reference}."
        case Shifted(what):
            return f"The candidate's {what} is the reference's, shifted by one position."
        case OtherTable():
            return (
                "That operation reads a table which depends on no input, such as RoPE's cosines, and which is not the "
                "reference's. Check the lines that compute it."
            )
        case Transposed(shape):
            return f"With its weight of shape {shape} transposed, the candidate agrees there."
        case Reordered(is_output=True):
            return "The candidate's output holds the reference's values in another order."
        case Reordered():
            return "There both multiply the same values, so one has them in another order. Check reshapes and repeats."
    return ""


def _about_narrowed(sides: dict[str, Account], found: Parity) -> str:
    sentences = []
    for side, account in sides.items():
        numbers, arrays = dict[float, str](), []
        for each in account.narrowed:
            if isinstance(constant := each.constant, Array):
                arrays.append(constant)
            elif constant.value not in numbers:
                change = f"{each.original:.6g} became {constant.value:.6g} before tracing"
                numbers[constant.value] = f"In the {side}, {change}, in {_located(constant.reader)}."
        sentences += list(numbers.values())[:_MOST_NAMED]
        if arrays:
            sentences.append(f"The {side} holds {count_of(len(arrays), 'array')} rounded to {arrays[0].dtype}.")
    if sentences:
        before = scientific(found.gap_with_own_constants)
        sentences.append(f"That is rounding too, so both were given the same. With each side's own, {before} is left.")
    return in_words(sentences)


def _about_allowance(sides: dict[str, Account], found: Parity) -> str:
    """Where rounding could not be taken out, a pass says less and a failure may be that rounding's."""
    sentences = [
        f"The {side}'s {_located(account.unwidened[0].place)} cannot be widened. It ran in "
        f"{account.unwidened[0].dtype}, and its inside was not looked at."
        for side, account in sides.items()
        if account.unwidened
    ]
    if found.is_explained and found.allowance > _NOTICEABLE:
        for side, account in sides.items():
            narrow = [each for each in account.loose if each.stored_as is not None and each.stored_as.itemsize < 4]
            sentences += [
                f"The {side} has a {each.stored_as} constant with no counterpart, in {_located(each.reader)}."
                for each in narrow[:1]
            ]
        sentences.append(
            f"A difference in logic of less than {scientific(found.allowance)} would not show, "
            "as constants and kernels keep that much rounding."
        )
    return in_words(sentences)


def _located(place: Place) -> str:
    parts = [place.op]
    if place.scope:
        parts.append(f"of {place.scope}")
    if place.line:
        parts.append(f"at {place.line}")
    if place.iteration is not None:
        parts.append(f"(pass {place.iteration} of its loop, counted from 0)")
    return " ".join(parts)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
