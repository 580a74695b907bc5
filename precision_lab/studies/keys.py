"""The keys that studies share."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from precision_lab.data.sizes import WINDOW_TOKENS
from precision_lab.errors import InputError
from precision_lab.numerics.presets import abridge, get_regime, named_with_cache, told_apart
from precision_lab.numerics.regime import KVCache, Regime
from precision_lab.records import Count, Lowered, Record, comma_listed, validate_choice

T = TypeVar("T")


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise InputError(f"Unknown encoding {name!r}. Try utf-8, utf-16 or cp1252.") from None
    return name


def _is_one_size(value: Any) -> Any:
    """pydantic reads only the start of a text, and would take `4500,5MB` for 4,500 bytes."""
    if isinstance(value, str) and not re.fullmatch(r"\s*(\d[\d_]*|(\d*\.)?\d+\s*[A-Za-z]*)\s*", value):
        raise InputError(f"{value!r} is no size. Write one number with no commas and its unit, as in 4.5GB or 105MB.")
    return value


def _has_a_unit(size: int) -> int:
    if size < 1000:
        raise InputError(f"That is {int(size)} bytes. Give a unit, as in 80GB.")
    return size


def _read_switch(value: Any) -> Literal["auto"] | bool:
    choice = validate_choice("setting", value, Literal["auto", "true", "false"])
    return "auto" if choice == "auto" else choice == "true"


def _read_regimes(specs: Any) -> tuple[Regime, ...]:
    specs = comma_listed(specs)
    keys = [spec.strip()[0] if isinstance(spec, str) and spec.count("=") == 1 else None for spec in specs]
    if any(first and second and first != second for first, second in itertools.pairwise(keys)):
        raise InputError("""A jmp string inside a list needs quotes: 'regimes=[bf16,"p=f32,c=f16,o=f32"]'.""")
    regimes = tuple(dict.fromkeys(map(get_regime, ["fp32", *specs])))
    if clashing := [regime.name for regime, apart in zip(regimes, told_apart(regimes), strict=True) if regime != apart]:
        raise InputError(f"Two different regimes are named {clashing[0]!r}. Give one a `name:` of its own.")
    return regimes


Size = Annotated[pydantic.ByteSize, BeforeValidator(_is_one_size), AfterValidator(_has_a_unit)]
Switch = Annotated[Literal["auto"] | bool, PlainValidator(_read_switch)]
Platform = Annotated[Literal["cpu", "gpu", "tpu"] | None, Lowered]
Location = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: str(v) if isinstance(v, os.PathLike) else v)]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
ListOf = Annotated[tuple[T, ...], Field(min_length=1), BeforeValidator(comma_listed)]
Distinct = AfterValidator(lambda items: tuple(dict.fromkeys(items)))
# Files are stored in full, so that a run's config.yaml reruns it whatever becomes of them.
AnyRegime = Annotated[Regime, PlainValidator(get_regime), PlainSerializer(abridge)]
Regimes = Annotated[
    tuple[Regime, ...], PlainValidator(_read_regimes), PlainSerializer(lambda regimes: list(map(abridge, regimes)))
]


class Mesh(Record):
    data: Count = 1
    model: Count = 1


class Hosts(Record):
    coordinator: str | None = None
    count: Count = 1
    id: Annotated[int, Field(ge=0)] | None = None
    detect: Annotated[Literal["slurm", "ompi", "gcetpu", "gketpu"] | None, Lowered] = None  # JAX's names

    @pydantic.model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.coordinator, self.count, self.id) == (None, 1, None):
            return self
        if self.detect:
            raise InputError("detect finds the coordinator, the count and the id. Leave those out.")
        if self.coordinator is None or self.count == 1 or self.id is None:
            raise InputError("Give hosts.coordinator, hosts.id and a hosts.count of 2 or more, or else hosts.detect.")
        address = re.fullmatch(r"(\[[\da-fA-F:]+\]|[\w.-]+):(\d{1,5})", self.coordinator)
        if not address or not 0 < int(address[2]) < 2**16:
            raise InputError(f"coordinator={self.coordinator} should be host 0's address and a free port: HOST:PORT.")
        if self.id >= self.count:
            raise InputError(f"id={self.id} should be less than count={self.count}. The first host is 0.")
        return self


class StudyConfig(Record):
    model_config = pydantic.ConfigDict(validate_default=True)

    out: Location = Field("results", description="The folder in which the run's own folder is made")
    platform: Platform = Field(None, description="cpu, gpu or tpu; by default JAX's choice")
    strict: bool = Field(True, description="false lets XLA skip roundings, as a plain jax.jit does")
    native_fp8: Switch = Field(
        "auto", description="auto takes the device's FP8 products if they pass a canary, true insists, false emulates"
    )
    quote: bool = Field(False, description="true lets the page, the Markdown and the JSON quote your own text")

    def regimes_used(self) -> tuple[Regime, ...]:
        """Those that the device must be shown to honour before the run starts."""
        return ()


class SpreadConfig(StudyConfig):
    """A study that can use many devices."""

    # Where the processes met is no part of the experiment, and a stored run holds no address.
    hosts: Hosts = Field(
        Hosts(),
        exclude=True,
        description="For several processes: hosts.coordinator=HOST:PORT, hosts.count and hosts.id; "
        "or hosts.detect=slurm, ompi, gcetpu or gketpu",
    )
    mesh: Mesh = Field(Mesh(), description="mesh.data devices split a batch, and mesh.model devices split each weight")


class PlannedConfig(SpreadConfig):
    """A study that cuts its work to the device's memory."""

    device_memory: Size | None = Field(
        None, description="The memory to plan for, as in 80GB; by default an accelerator's own, and on a CPU one block"
    )
    three_pass: Switch = Field(
        "auto",
        description="FP32 products of BF16 weights in three BF16 passes; auto is where an accelerator passes a canary",
    )


class RegimesConfig(StudyConfig):
    regimes: Regimes = Field(
        default_factory=lambda: _read_regimes(["bf16", "fp16"]),
        description="Presets, quoted jmp strings and YAML files; fp32 is always run",
    )

    def regimes_used(self) -> tuple[Regime, ...]:
        return self.regimes


class CandidateKeys(Record):
    """Written as a mapping, or as its `model` alone."""

    model: Location
    regime: AnyRegime = get_regime("fp32")
    kv_cache: KVCache = None
    name: Annotated[str, Field(min_length=1)] | None = None

    @property
    def runs_in(self) -> Regime:
        return named_with_cache(self.regime, self.kv_cache)

    @property
    def label(self) -> str:
        return self.name or PurePath(os.path.abspath(self.model)).name  # noqa: PTH100 (a link keeps its own name)


def _read_candidates(specs: Any) -> list[Any]:
    specs = [] if specs in (None, "") else comma_listed(specs)
    return [{"model": spec} if isinstance(spec, str | os.PathLike) else spec for spec in specs]


Candidates = Annotated[tuple[CandidateKeys, ...], BeforeValidator(_read_candidates)]


def check_row_names(candidates: Sequence[CandidateKeys], taken: Sequence[str]) -> None:
    names = list(taken)
    for candidate in candidates:
        if candidate.label in names:
            raise InputError(
                f"Two rows would be named {candidate.label!r}. Give the candidate a name of its own, "
                f"as in 'candidates=[{{model: {candidate.model}, name: mine}}]'."
            )
        names.append(candidate.label)


class CandidatesConfig(RegimesConfig):
    candidates: Candidates = Field(
        (),
        description="Other checkpoints of the same model: hub names, folders or .gguf files, "
        "or {model: X, regime: bf16, name: Y}",
    )

    def regimes_used(self) -> tuple[Regime, ...]:
        return tuple(dict.fromkeys([*self.regimes, *(candidate.runs_in for candidate in self.candidates)]))

    @pydantic.model_validator(mode="after")
    def _names_each_row_once(self) -> Self:
        _read_regimes(self.regimes_used())
        check_row_names(self.candidates, taken=[regime.name for regime in self.regimes])
        return self


class CacheKeys(Record):
    """It must be the last of a config's bases, so that its key is read before those that it changes."""

    kv_cache: KVCache = Field(
        None, description="fp8, q8_0 or q4_0: the KV cache of every regime and candidate but the reference"
    )

    @pydantic.field_validator("kv_cache", mode="before")
    @classmethod
    def _is_one_cache(cls, spec: Any) -> Any:
        if isinstance(spec, list | tuple) or "," in str(spec):
            raise InputError("A run takes one cache here. For several, use 'sweep.kv_cache=[fp8,q8_0,q4_0]'.")
        return spec

    @pydantic.field_validator("regimes", check_fields=False)
    @classmethod
    def _caches_regimes(cls, regimes: tuple[Regime, ...], keys: pydantic.ValidationInfo) -> tuple[Regime, ...]:
        return with_cache(regimes, keys.data.get("kv_cache"))

    @pydantic.field_validator("base", "sampler", check_fields=False)
    @classmethod
    def _caches_regime(cls, regime: Regime | None, keys: pydantic.ValidationInfo) -> Regime | None:
        kv_cache = keys.data.get("kv_cache")
        if regime == get_regime("fp32"):
            return named_with_cache(get_regime("fp32"), kv_cache)
        return regime and regime.with_cache(kv_cache)

    @pydantic.field_validator("candidates", check_fields=False)
    @classmethod
    def _caches_candidates(cls, candidates: Sequence[CandidateKeys], keys: pydantic.ValidationInfo) -> Any:
        if not (kv_cache := keys.data.get("kv_cache")):
            return candidates
        for candidate in candidates:
            candidate.runs_in.with_cache(kv_cache)  # which refuses one that has another
        return tuple(candidate.model_copy(update={"kv_cache": kv_cache}) for candidate in candidates)


def with_cache(regimes: tuple[Regime, ...], kv_cache: str | None) -> tuple[Regime, ...]:
    """The first is the reference, and fp64 shows its noise, so they stay. With no other, the cache gets a row alone."""
    if not (regimes and kv_cache):
        return regimes
    reference, *others = regimes
    fp64 = get_regime("fp64")
    if all(each == fp64 for each in others):
        return *regimes, named_with_cache(reference, kv_cache)
    return reference, *(each if each == fp64 else each.with_cache(kv_cache) for each in others)


class TextSpec(NamedTuple):
    name: str
    encoding: str = "utf-8"
    field: str = "text"
    max_tokens: int | None = None


class TextKeys(Record):
    text: Location = Field(
        "bundled:passages",
        description="Texts or conversations: a text, CSV, TSV, JSON or Parquet file, a folder, or bundled:NAME",
    )
    text_field: str = Field("text", min_length=1, description="The column or field that holds each row's text")
    encoding: Encoding = Field("utf-8", description="The text's encoding, such as utf-16 or cp1252; none is guessed")
    max_tokens: Count | None = Field(None, description="Read no more than this many tokens of the text")

    @property
    def text_spec(self) -> TextSpec:
        return TextSpec(self.text, self.encoding, self.text_field, self.max_tokens)


class TextConfig(TextKeys, StudyConfig):
    model: Location = Field(description="A Hugging Face name, name@revision, or a local folder")
    seq_len: Annotated[Count, Field(ge=2)] | None = Field(
        None,
        description=f"Tokens in a window. By default a text is cut into windows of {WINDOW_TOKENS} and a conversation "
        "is read whole, each up to the model's limit",
    )
    store_tokens: bool = Field(True, description="false keeps the text out of the stored tables")


class ModelOnTextConfig(TextConfig, RegimesConfig):
    pass


def check_heads(width: int, heads: int) -> None:
    if width % (2 * heads):
        raise InputError(f"width={width} must be a multiple of twice heads={heads}.")
