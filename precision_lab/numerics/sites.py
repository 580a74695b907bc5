"""Where an operation stands in a model: its scope and its roles."""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate, product
from typing import NamedTuple

from precision_lab.errors import unknown

OPTIMIZER = "optimizer"
# These change only where they are named, and never along with the scope around them.
GUARDED_ROLES = ("positions", "kv_cache", OPTIMIZER)
# `matmul` belongs to every matrix product and convolution. The rest come from markers or scope names.
ROLES = (
    *("matmul", "linear", "norm", "softmax", "scores", "residual", "activation", "head", "loss"),
    *("router", "experts", "short_conv", *GUARDED_ROLES),
)

ITSELF = "$"
TOP = "(top)"  # how the empty scope is shown


def get_role(name: str) -> str:
    if (role := name.strip().lower()) not in ROLES:
        raise unknown("role", name, ROLES)
    return role


@dataclass(frozen=True, order=True)
class Site:
    """A dotted scope such as `layers.4.mlp.down`, and the roles in force there, innermost first."""

    scope: str = ""
    roles: tuple[str, ...] = ()
    guessed: tuple[str, ...] = field(default=(), compare=False)  # those of its roles that only a name suggests
    line: str = ""  # `model.py:12`, in a function that is run as written

    @property
    def lineage(self) -> list[str]:
        """This scope and all that enclose it: `layers`, `layers.4`, `layers.4.mlp`, …"""
        return list(accumulate(self.scope.split("."), join_scopes))

    @property
    def guard(self) -> str | None:
        return next((role for role in self.roles if role in GUARDED_ROLES), None)

    def lies_in(self, glob: str) -> bool:
        """Globs take `*`, `?`, `[0-3]` and `{q,k,v}`, in any letter case. A closing `$` leaves out the scopes below."""
        if glob.endswith(ITSELF):
            return bool(_pattern(glob.removesuffix(ITSELF), self.scope.count(".")).match(self.scope.lower()))
        return any(_pattern(glob).match(scope.lower()) for scope in self.lineage)

    def with_role(self, role: str, *, is_guess: bool = False) -> "Site":
        """With that as its innermost role. One that is declared anywhere is no guess."""
        others = tuple(other for other in self.roles if other != role)
        guessed = tuple(other for other in self.guessed if other != role)
        if is_guess and (role not in self.roles or role in self.guessed):
            guessed = (role, *guessed)
        return replace(self, roles=(role, *others), guessed=guessed)

    def without_guesses(self, *, but: Collection[str] = ()) -> "Site":
        kept = tuple(role for role in self.guessed if role in but)
        roles = tuple(role for role in self.roles if role in kept or role not in self.guessed)
        return replace(self, roles=roles, guessed=kept)

    def of_product(self, *, has_batch: bool) -> "Site":
        """Where nothing says what a product is, one with no batch axes is a linear layer; attention's have some.

        A name can make it the head, which no preset widens, and nothing else.
        """
        site = self.without_guesses(but=["head"])
        is_linear = set(site.roles) <= {"head"} and not has_batch
        return replace(site, roles=(*site.roles, "linear", "matmul") if is_linear else (*site.roles, "matmul"))

    def under(self, prefix: str) -> "Site":
        return replace(self, scope=join_scopes(prefix, self.scope))

    def within(self, prefix: str) -> "Site":
        """The site that is this one when it is put `under` that prefix."""
        return replace(self, scope=self.scope.removeprefix(prefix).removeprefix("."))


def short_line(line: str) -> str:
    """`path:number` without its folders, so that it stays true when the code is moved."""
    return re.split(r"[/\\]", line)[-1]


def join_scopes(*parts: str) -> str:
    return ".".join(filter(None, parts))


class InLayer(NamedTuple):
    """A scope, cut around the number of its layer if it has one."""

    before: str
    number: int | None = None
    after: str = ""

    def with_numbers(self, numbers: str) -> str:
        return self.before if self.number is None else self.before + numbers + self.after


def split_layer(name: str) -> InLayer:
    """For what has a name and no stages: the first number is its layer's, as in `layers.4.mlp` or `Block_4`."""
    before, *rest = re.split(r"(?<=[._])(\d+)\b", name, maxsplit=1)
    return InLayer(before, int(rest[0]), rest[1]) if rest else InLayer(before)


def numbers_by_name(places: Iterable[InLayer]) -> dict[tuple[str, str], set[int]]:
    """For those that differ in their layer alone, what stands before and after its number, with those numbers."""
    numbers: dict[tuple[str, str], set[int]] = {}
    for before, number, after in places:
        numbers.setdefault((before, after), set()).update([] if number is None else [number])
    return numbers


def fold_layers(names: Iterable[str]) -> list[str]:
    """Spells a list of names in less room: `layers.0-2,5.mlp`."""
    numbers = numbers_by_name(map(split_layer, names))
    return [before + spell_ranges(found) + after for (before, after), found in numbers.items()]


def spell_ranges(numbers: Collection[int]) -> str:
    """{0, 1, 2, 5} as "0-2,5"."""
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


@functools.cache
def _pattern(glob: str, dots: int | None = None) -> re.Pattern[str]:
    """For whole scopes in lower case. With `dots`, only the choices in braces that leave so many count."""
    plains = [plain for plain in _expand(glob.lower()) if dots in (None, plain.count("."))]
    return re.compile("|".join(map(fnmatch.translate, plains)) or "(?!)")


def _expand(glob: str) -> tuple[str, ...]:
    pieces = re.split(r"\{([^{}]*)\}", glob)  # the odd ones stood in braces
    choices = [map(str.strip, piece.split(",")) if i % 2 else [piece] for i, piece in enumerate(pieces)]
    return tuple(map("".join, product(*choices)))
