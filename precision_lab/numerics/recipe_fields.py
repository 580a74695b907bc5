"""Recipes as a regime file has them: a name, or a format, a block and a scale for each operand."""

import re
from typing import Annotated, Any

from pydantic import PlainValidator

from precision_lab.errors import InputError, unknown
from precision_lab.numerics.formats import FP64, Format, get_format
from precision_lab.numerics.grids import GRIDS, Grid
from precision_lab.numerics.recipes import OPERANDS, RECIPES, ROW, Encoding, Recipe, Scale, throughout
from precision_lab.records import Lowered, Record, validate

_EXAMPLE = "{weights: {format: int4, block: 64}}"


def get_recipe(spec: Any) -> Recipe:
    """A recipe by name, or from a mapping of its operands. A format's name stands for a plain cast of every operand."""
    if isinstance(spec, Recipe):
        return spec
    if isinstance(spec, dict):
        return _defined(spec)
    if (name := str(spec).strip().lower()) in RECIPES:
        return RECIPES[name]
    if name in GRIDS:
        raise InputError(f"{name} needs a block. Define the recipe, as in {{weights: {{format: {name}, block: 64}}}}.")
    try:
        fmt = get_format(name)
    except InputError:
        raise unknown("recipe", str(spec), RECIPES) from None
    return throughout(fmt.name, Encoding(_narrow(fmt)))


def recipe_fields(recipe: Recipe) -> str | dict[str, Any]:
    """What `get_recipe` reads back as `recipe`."""
    if not recipe.name.startswith("["):
        return recipe.name
    return {operand: _fields(encoding) for operand in OPERANDS if (encoding := getattr(recipe, operand))}


def _read_format(spec: Any) -> Format | Grid:
    name = str(spec).strip().lower()
    if name not in GRIDS and re.match(r"u?int|nf", name):
        raise unknown("format", name, GRIDS)
    return GRIDS.get(name) or _narrow(get_format(spec))


def _narrow(fmt: Format) -> Format:
    if fmt == FP64:
        raise InputError("A recipe narrows a product's operands. Give fp64 as a format.")
    return fmt


def _read_block(spec: Any) -> tuple[int, int] | None:
    words = "x".join(map(str, spec)) if isinstance(spec, list | tuple) else str(spec).strip().lower()
    if spec is None or words == "tensor":
        return None
    if words in ("row", "channel", "token"):
        return ROW
    if not (sizes := re.fullmatch(r"(?:([1-9]\d{0,8}) ?[x×] ?)?([1-9]\d{0,8})", words)):
        raise InputError(f"A block is tensor, row, a length such as 64, or a size such as 128x128, not {spec!r:.40}.")
    return int(sizes[1] or 1), int(sizes[2])


class _Operand(Record):
    format: Annotated[Format | Grid, PlainValidator(_read_format)]
    block: Annotated[tuple[int, int] | None, PlainValidator(_read_block)] = None
    scale: Annotated[Scale | None, Lowered] = None


def _read_encoding(spec: Any) -> Encoding | None:
    if spec is None or str(spec).lower() == "none":
        return None
    if not isinstance(spec, dict):
        raise InputError(f"An operand takes a format, a block and a scale, as in {_EXAMPLE}.")
    given = validate(_Operand, spec)
    fmt, has_block = given.format, "block" in given.model_fields_set
    scale = given.scale or ("fp32" if has_block else "none")
    if isinstance(fmt, Grid) and not (has_block and scale in ("fp32", "bf16", "fp16")):
        raise InputError(f"{fmt} needs a block, such as row or 64, and a scale of fp32, bf16 or fp16.")
    if scale == "none" and given.block:
        raise InputError("A block is what shares a scale. Leave it out, or choose a scale.")
    if scale != "none" and isinstance(fmt, Format) and fmt.exponent_bits > 5:
        raise InputError(f"{fmt} has too wide a range to be scaled. Leave out its block and its scale.")
    return Encoding(fmt, scale, given.block)


class _Operands(Record):
    weights: Annotated[Encoding | None, PlainValidator(_read_encoding)] = None
    activations: Annotated[Encoding | None, PlainValidator(_read_encoding)] = None
    gradients: Annotated[Encoding | None, PlainValidator(_read_encoding)] = None


def _defined(spec: dict[str, Any]) -> Recipe:
    """Its name spells it out, so that it is printed with every figure."""
    encodings = dict(validate(_Operands, spec))
    if not (encodings["weights"] or encodings["activations"]):
        raise InputError(f"A recipe needs weights, activations or both, as in {_EXAMPLE}.")
    parts = (f"{operand} {_spelt(encoding)}" for operand, encoding in encodings.items() if encoding)
    return Recipe(f"[{'; '.join(parts)}]", **encodings)


def _fields(encoding: Encoding) -> dict[str, str]:
    block = "row" if encoding.block == ROW else "x".join(map(str, encoding.block or ["tensor"]))
    return {"format": str(encoding.format), "block": block, "scale": encoding.scale}


def _spelt(encoding: Encoding) -> str:
    words = "{format} unscaled" if encoding.scale == "none" else "{format} by {block}, {scale} scale"
    return words.format(**_fields(encoding))
