from typing import Any

import pandas as pd

from precision_lab.report.tables import Cells, by_column, by_row


def display(summary: pd.DataFrame) -> pd.DataFrame:
    return by_column({row["regime"]: _column(row) for row in summary.to_dict("records")})


def brief(summary: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        return {
            "step ms": _figure(1e3 * row.step_seconds),
            "step peak MB": _figure(row.step_peak_bytes / 1e6),
            "forward tokens/s": _figure(row.forward_tokens_per_second),
            "matmul GFLOP/s": _figure(row.matmul_gflops),
        }

    return by_row({row.regime: cells(row) for row in summary.sort_values("step_seconds").itertuples()}, "regime")


def findings(summary: pd.DataFrame) -> list[str]:
    reference, *rows = summary.itertuples()
    sentences = []
    for row in rows:
        ratio = row.step_seconds / reference.step_seconds
        sentence = f"A {row.regime} step takes {ratio:.2f} times as long as fp32's"
        if row.step_seconds_min <= reference.step_seconds_max and reference.step_seconds_min <= row.step_seconds_max:
            sentence += ", which is within their spread"
        emulated = " It is emulated, so that says nothing of hardware made for it." if row.emulated else ""
        sentences.append(f"{sentence}.{emulated}")
    return sentences


def _column(row: dict[Any, Any]) -> Cells:
    def with_range(label: str, key: str, scale: float = 1) -> Cells:
        median, least, most = (_figure(scale * row[key + end]) for end in ("", "_min", "_max"))
        return {label: median, (label, f"{label.split()[0]} range"): f"{least} to {most}"}

    return {
        "ran": "emulated" if row["emulated"] else "natively",
        **with_range("matmul GFLOP/s", "matmul_gflops"),
        **with_range("forward tokens/s", "forward_tokens_per_second"),
        **with_range("step ms", "step_seconds", 1e3),
        "forward peak MB": _figure(row["forward_peak_bytes"] / 1e6),
        "step peak MB": _figure(row["step_peak_bytes"] / 1e6),
        "compilation s": f"{row['compile_seconds']:.1f}",
    }


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
