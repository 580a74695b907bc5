"""What readers rely on in a manifest. One that lacks this shape is damaged, though it may be sound JSON."""

from typing import Any, Self

import pydantic

from precision_lab.runs.findings import Kind


class _Part(pydantic.BaseModel):
    """A key with a default may be absent, and any other key may be added."""

    model_config = pydantic.ConfigDict(strict=True)


class _Device(_Part):
    kind: str


class _Versions(_Part):
    jax: str


class _Products(_Part):
    three_pass: bool
    native_fp8: bool


class _Model(_Part):
    name: str = ""
    fingerprint: str | None = None


class _Text(_Part):
    name: str
    tokens: int
    scored_tokens: int | None  # None where the text only gives prompts
    sha256: str


class _Regime(_Part):
    name: str


class _Canary(_Part):
    name: str
    format: str
    passed: bool
    got: Any
    expected: Any


class _Finding(_Part):
    kind: Kind = pydantic.Field(strict=False)
    sentence: str
    code: str = ""
    row: str = ""
    quoted: str = ""


class _Display(_Part):
    title: str | None
    index: list[str | int | float]
    columns: list[str | int | float]
    data: list[list[Any]]

    @pydantic.model_validator(mode="after")
    def _is_rectangular(self) -> Self:
        if list(map(len, self.data)) != [len(self.columns)] * len(self.index):
            raise ValueError("A cell is missing.")
        return self


_NO_TEXT = _Text(name="", tokens=0, scored_tokens=0, sha256="")


class Manifest(_Part):
    status: str
    experiment: str
    started: str
    config_sha256: str
    study: str
    strict: bool
    device: _Device
    model: _Model = _Model()
    text: _Text = _NO_TEXT
    verify_text: _Text = _NO_TEXT
    display: _Display
    brief: _Display
    sweep: dict[str, Any]
    versions: _Versions
    execution: dict[str, str]
    products: _Products
    tables: list[str]
    findings: list[_Finding]
    trains: bool
    cautions: list[str]
    gate_tripped: bool
    regimes: list[_Regime]
    canaries: list[_Canary]

    @pydantic.model_validator(mode="after")
    def _lists_its_tables(self) -> Self:
        if self.status == "finished" and "summary" not in self.tables:
            raise ValueError("A finished run has a summary.")
        return self
