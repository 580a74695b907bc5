from collections.abc import Mapping
from typing import Any

import pandas as pd

from precision_lab.analysis.ranking import worst
from precision_lab.models.stored.tensors import UNQUANTISED
from precision_lab.numerics.formats import BY_NAME, get_format
from precision_lab.report.numbers import megabytes
from precision_lab.report.tables import Cells, by_column, by_row

_LEFT_OUT = {
    "buffer": "buffers",
    "copy": "copies of a tied weight",
    "scale": "scales, zero points or indices",
    "other": "integers or packed values",
}


def display(summary: pd.DataFrame) -> pd.DataFrame:
    return by_column({row.format: _column(row) for row in summary.itertuples()})


def brief(summary: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        counts = {"overflow": row.overflow, "become zero": row.to_zero, "changed": row.changed}
        return {"MB": megabytes(row.weight_bytes)} | {name: f"{count:,}" for name, count in counts.items()}

    widest_first = summary.sort_values(["weight_bytes", "changed"], ascending=[False, True], kind="stable")
    return by_row({row.format: cells(row) for row in widest_first.itertuples()}, "weights in")


def findings(summary: pd.DataFrame, tensors: pd.DataFrame) -> list[str]:
    if not summary.elements[0]:
        return ["There is no float weight to cast."]
    sentences = [_about(row, tensors[tensors.format == row.format]) for row in summary.itertuples()]
    if count := summary.nonfinite[0]:
        sentences.insert(
            0, f"{count:,} weights are already NaN or infinite, most of them in {_worst(tensors, 'nonfinite')}."
        )
    return sentences


def notes(headers: pd.DataFrame, raw_config: Mapping[str, Any]) -> list[str]:
    weights = headers[headers.kind == "weight"]
    if not weights.elements.sum():
        return _left_out(headers)
    sentences = [_stored(weights, raw_config), *_left_out(headers)]
    if len(quantized := weights[~weights.dtype.isin(UNQUANTISED)]):
        bits = 8 * quantized.stored_bytes.sum() / max(quantized.elements.sum(), 1)
        sentences.append(f"Quantised weights are counted with their scales applied, and take {bits:.3g} bits each.")
    return [*sentences, "Weights that fit a format say nothing of the activations, which are often far larger."]


def in_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.2f} GiB"


def _column(row: Any) -> Cells:
    def counted(count: int) -> str:
        if count in (0, row.elements):
            return f"{count:,} (all)" if count else "0"
        return f"{count:,} ({min(100 * count / row.elements, 99.9):.3g}%)"

    return {
        "elements": f"{row.elements:,}",
        "largest magnitude": f"{row.max_abs:.6g}",
        "overflow": counted(row.overflow),
        "below normal": counted(row.below_normal),
        ("below normal", "become zero"): counted(row.to_zero),
        "changed": counted(row.changed),
        "weight memory": in_bytes(row.weight_bytes),
        "KV cache a token": "-" if pd.isna(row.kv_bytes_per_token) else in_bytes(row.kv_bytes_per_token),
    }


def _stored(weights: pd.DataFrame, raw_config: Mapping[str, Any]) -> str:
    by_dtype = weights.groupby("dtype").elements.sum().sort_values(ascending=False)
    shares = ", ".join(f"{count:,} in {dtype}" for dtype, count in by_dtype.items())
    sentence = f"The weights take {in_bytes(weights.stored_bytes.sum())} as stored: {shares}."
    claimed = str(raw_config.get("dtype") or raw_config.get("torch_dtype"))
    if (
        claimed in BY_NAME
        and by_dtype.index[0] in UNQUANTISED
        and BY_NAME[claimed] != BY_NAME.get(str(by_dtype.index[0]).lower())
    ):
        sentence += f" Its config.json says {claimed}."
    return sentence


def _left_out(headers: pd.DataFrame) -> list[str]:
    groups = {words: headers[headers.kind == kind] for kind, words in _LEFT_OUT.items()}
    return [
        f"Left out as {words}: {rows.elements.sum():,} elements, in {rows.tensor.iloc[0]}"
        + (f" and {len(rows) - 1:,} more." if len(rows) > 1 else ".")
        for words, rows in groups.items()
        if len(rows)
    ]


def _about(row: Any, tensors: pd.DataFrame) -> str:
    if not row.changed:
        return f"{row.format} holds every {'finite ' if row.nonfinite else ''}weight exactly."
    ceiling = get_format(row.format).max
    if row.overflow:
        top = f"overflows at {row.overflow:,} weights: {_worst(tensors, 'max_abs')} reaches {row.max_abs:,.6g}"
        top += f", and the ceiling is {ceiling:,.6g}"
    else:
        top = "overflows nowhere"
    zeroed = f", and zeroes {row.to_zero:,} (most in {_worst(tensors, 'to_zero')})" if row.to_zero else ""
    return f"{row.format} {top}. It changes {row.changed:,} weights{zeroed}."


def _worst(tensors: pd.DataFrame, column: str) -> str:
    return str(worst(tensors, tensors[column]).tensor.iloc[0])
