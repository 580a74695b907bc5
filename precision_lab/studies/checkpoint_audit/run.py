import math
from collections.abc import Sequence

import pandas as pd

from precision_lab.analysis.weights import COUNTS, count_casts
from precision_lab.models.inventory import Inventory, cached_values_per_token, language_keys, take_inventory
from precision_lab.models.loader import can_open
from precision_lab.models.stored.heads import other_purpose
from precision_lab.models.stored.scales import about_damage, about_fused_scales
from precision_lab.numerics.formats import Format
from precision_lab.streaming.threads import Progress
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.checkpoint_audit.findings import brief, display, findings, notes
from precision_lab.studies.checkpoint_audit.keys import Config
from precision_lab.studies.commands import next_step


def run(config: Config, context: Context) -> Outcome:
    inventory = take_inventory(config.model)
    headers = _headers(inventory)
    tensors = _count(inventory, config.formats, context.progress)
    cached = cached_values_per_token(inventory.raw_config)
    summary = pd.DataFrame([_total(tensors[tensors.format == fmt.name], fmt, cached) for fmt in config.formats])
    summary = summary.astype({"kv_bytes_per_token": "Int64"})
    identity = {
        "name": config.model,
        "revision": inventory.source.revision,
        "family": str(inventory.raw_config.get("model_type", "")) or None,
        "parameters": int(summary.elements[0]),
        "stored_dtypes": sorted(set(headers.dtype)),
    }
    next_steps = []
    if _can_be_run(inventory):
        next_steps.append(next_step("check its activations", "activation_audit", config, regimes=["bf16", "fp16"]))
    return Outcome(
        tables={"summary": summary, "tensors": tensors, "headers": headers},
        display=display(summary),
        brief=brief(summary),
        answer=findings(summary, tensors),
        cautions=_about_scales(inventory),
        next_steps=next_steps,
        notes=notes(headers, inventory.raw_config),
        identity={"model": identity},
    )


def _can_be_run(inventory: Inventory) -> bool:
    """As a language model, with what is installed here."""
    source, raw = inventory.source, inventory.raw_config
    if "vocab_size" not in language_keys(raw) or source.ggufs or other_purpose(source, raw):
        return False
    return can_open(source.name) and source.find("tokenizer.json") is not None


def _about_scales(inventory: Inventory) -> list[str]:
    weights = inventory.tensors.values()
    return [*about_damage(weights, inventory.quantization), *about_fused_scales(weights)]


def _headers(inventory: Inventory) -> pd.DataFrame:
    rows = [
        (name, inventory.kinds[name], t.dtype, str(list(t.shape)), math.prod(t.shape), t.bytes, t.stored_bytes)
        for name, t in sorted(inventory.tensors.items())
    ]
    return pd.DataFrame(rows, columns=["tensor", "kind", "dtype", "shape", "elements", "bytes", "stored_bytes"])


def _count(inventory: Inventory, formats: Sequence[Format], progress: Progress) -> pd.DataFrame:
    weights = {name: t for name, t in sorted(inventory.tensors.items()) if inventory.kinds[name] == "weight"}
    total, rows = sum(tensor.bytes for tensor in weights.values()), []
    for name, tensor in weights.items():
        rows += [{"tensor": name, **row} for row in count_casts(tensor.chunks(), formats)]
        progress(tensor.bytes / max(total, 1))
    return pd.DataFrame(rows, columns=["tensor", "format", "elements", "max_abs", *COUNTS, "nonfinite"])


def _total(rows: pd.DataFrame, fmt: Format, cached: int | None) -> dict[str, object]:
    """Bytes are those of the values alone, packed."""
    bits, elements = fmt.stored_bits, int(rows.elements.sum())
    return {
        "format": fmt.name,
        "elements": elements,
        "max_abs": max(rows.max_abs, default=0.0),
        **{name: int(rows[name].sum()) for name in (*COUNTS, "nonfinite")},
        "weight_bytes": math.ceil(elements * bits / 8),
        "kv_bytes_per_token": cached and cached * bits // 8,
    }
