"""Values that users write, and their validation into typed ones."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar, get_args, get_origin

import pydantic
from pydantic import BeforeValidator, Field

from precision_lab.errors import InputError, unknown

ModelT = TypeVar("ModelT", bound=pydantic.BaseModel)


class Record(pydantic.BaseModel):
    """A frozen, hashable value that users may write as a mapping. Keys take any letter case."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that do not hold their defaults."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for key in fields:
            if key.lower() not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return {key.lower(): value for key, value in fields.items()}

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _guess_no_number(cls, value: Any, field: pydantic.ValidationInfo) -> Any:
        """pydantic would take 10.000 for ten, where half of the world means ten thousand."""
        wanted = _types_within(cls.model_fields[str(field.field_name)].annotation)
        words = value if isinstance(value, list | tuple) else [value]
        if tuple in wanted and wanted & {int, float}:
            words = value.split(",") if isinstance(value, str) else words
            refuse_split_number(words)
        for word in words if int in wanted else ():
            if isinstance(word, str) and re.fullmatch(r"\s*\+?[1-9]\d{0,2}([.,]\d{3})+\s*", word):
                raise _ambiguous(word.strip())
        return value


def refuse_split_number(items: Iterable[Any]) -> None:
    """In a list, 2,048 would be a 2 and a 48. Only the leading zero gives that away."""
    typed = ",".join(item if isinstance(item, str) else "" for item in items)
    if number := re.search(r"(?<![^,])[1-9]\d{0,2},0\d\d(,\d{3})*(?![^,])", typed):
        raise _ambiguous(number[0])


def refuse_grouped_power(value: Any) -> Any:
    """A loss scale may have a fraction, but 65.536 is far likelier to be 2¹⁶."""
    is_grouped = isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value.strip())
    if is_grouped and int(value.replace(".", "")).bit_count() == 1:
        raise _ambiguous(value.strip())
    return value


def _ambiguous(number: str) -> InputError:
    digits = re.sub(r"\D", "", number)
    return InputError(f"{number} is ambiguous. Write a whole number without separators, as in {digits}.")


def _types_within(annotation: Any) -> set[Any]:
    outermost = {kind for kind in (int, float, tuple) if kind in (annotation, get_origin(annotation))}
    return outermost.union(*map(_types_within, get_args(annotation)))


def validate(model: type[ModelT], fields: Any, source: str = "") -> ModelT:
    """`fields` as a `model`, or one short error about the first field at fault."""
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if cause := first.get("ctx", {}).get("error"):
            problem = str(cause)
        elif first["type"] == "missing":
            problem = "A value is required."
        else:
            problem = f"{first['msg']}, not {first['input']!r:.60}."
        key = ".".join(map(str, first["loc"]))
        raise InputError(": ".join(filter(None, [source, key, problem]))) from None


def validate_choice(key: str, value: Any, choices: Any) -> Any:
    """`value` in lower case, if that is among the `Literal` type's `choices`."""
    if (choice := str(value).strip().lower()) not in get_args(choices):
        raise unknown(key, str(value), get_args(choices))
    return choice


def listed(value: Any) -> list[Any]:
    """One value stands for a list."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict | Record) else [value]


def comma_listed(value: Any) -> list[Any]:
    """`listed`, where `a,b` stands for a list too, unless it is a jmp string or a path that exists."""
    if not isinstance(value, str) or "=" in value:
        return listed(value)
    if os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111 (a Path raises on a long name)
        return [value]
    return [item.strip() for item in value.split(",")]


def _whole_number(value: Any) -> Any:
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value) else value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Lowered = BeforeValidator(_lowered)
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole_number)]
