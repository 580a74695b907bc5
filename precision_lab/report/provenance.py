"""How runs were made: their regimes in full, and all else that the manifest records."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from precision_lab.errors import InputError
from precision_lab.numerics.description import without_training
from precision_lab.numerics.presets import get_regime
from precision_lab.report.numbers import count_of
from precision_lab.runs.results import Run
from precision_lab.runs.store import CONFIG
from precision_lab.yaml_files import dump_yaml

_SHOWN_ELSEWHERE = {"findings", "cautions", "gate_tripped", "display", "brief", "tables", "status", "trains"}
_SHOWN_ELSEWHERE |= {"regimes", "execution"}
_FIRST = ("run", "experiment", "study", "sweep", "started", "seconds", "model", "text", "verify_text", "device")


@dataclass(frozen=True)
class Definition:
    name: str
    description: str
    yaml: str
    execution: Mapping[str, str]  # by the letter of each run: "native", "emulated", or "" for a fix that it found


def definitions(runs: Mapping[str, Run]) -> list[Definition]:
    """Each regime once, unless runs define its name differently."""
    found: dict[str, tuple[dict[str, Any], dict[str, str]]] = {}
    for letter, run in runs.items():
        for fields in run.manifest["regimes"]:
            _, execution = found.setdefault(json.dumps(fields, sort_keys=True), (fields, {}))
            execution[letter] = run.manifest["execution"].get(fields["name"], "")
    trains = any(run.manifest["trains"] for run in runs.values())
    return [
        Definition(
            fields["name"],
            _describe(fields, training=trains),
            dump_yaml(fields if trains else without_training(fields)).rstrip(),
            execution,
        )
        for fields, execution in found.values()
    ]


def records(runs: Mapping[str, Run]) -> list[tuple[str, list[list[tuple[str, str]]]]]:
    """For each key of any manifest, and then for each run, its parts as names and values."""
    manifests = [{"run": run.name, **run.manifest} for run in runs.values()]
    keys = dict.fromkeys([*_FIRST, *(key for manifest in manifests for key in manifest if key not in _SHOWN_ELSEWHERE)])
    rows = [(key.replace("_", " "), [_parts(key, manifest.get(key)) for manifest in manifests]) for key in keys]
    return [(key, cells) for key, cells in rows if any(cells)]


def swept(manifest: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in manifest["sweep"].items()]


def emulated(manifest: Mapping[str, Any]) -> list[str]:
    return [name for name, how in manifest["execution"].items() if how == "emulated"]


def heading(manifest: Mapping[str, Any]) -> str:
    parts = [manifest["experiment"], *swept(manifest)]
    if model := manifest.get("model"):
        parts.append(model["name"])
    if text := manifest.get("text"):
        parts.append(text_heading(text))
    parts.append(manifest["device"]["kind"] + ("" if manifest["strict"] else ", NOT STRICT: XLA may skip roundings"))
    return " | ".join(parts)


def text_heading(text: Mapping[str, Any]) -> str:
    """A manifest's text, and how much of it counted."""
    scored = text["scored_tokens"]
    counts = [f"{text['tokens']:,} tokens of prompts" if scored is None else f"{scored:,} tokens"]
    if cut := text.get("cut_chats"):
        counts.append(f"{cut:,} of {count_of(text['chats'], 'conversation')} cut at {text['chat_limit']:,} tokens")
    if skipped := text.get("skipped_rows"):
        counts.append(f"{count_of(skipped, 'empty row')} skipped")
    return f"{text['name']} ({', '.join(counts)})"


def about_method(manifest: Mapping[str, Any]) -> list[str]:
    """Sentences on the candidates' files, the products that were taken and the device's plan."""
    sentences = list(map(_about_candidate, manifest.get("candidates", {}).values()))
    sentences += _about_products(manifest["products"])
    if (plan := manifest.get("plan", {})).get("device_memory"):
        sentences.append(_about_plan(plan))
    return sentences


def _about_candidate(candidate: Mapping[str, Any]) -> str:
    besides = f", with {quantised}" if (quantised := candidate.get("also_quantises")) else ""
    stored = f"weights in {', '.join(candidate['stored_dtypes'])}"
    return f"{candidate['name']}: {stored}{besides}; run in {candidate['regime']}."


def _about_plan(plan: Mapping[str, Any]) -> str:
    weights = "stay on the device" if plan["resident"] else "are read a block ahead"
    return (
        f"Planned for {plan['device_memory'] / 1e9:.3g} GB: weights {weights}, batches have up to "
        f"{plan['batch_tokens']:,} tokens, and the head goes in slices of up to {plan['head_positions']:,} positions "
        f"by {plan['head_tokens']:,} tokens."
    )


def _about_products(products: Mapping[str, Any]) -> list[str]:
    """A sentence for each faster product that a run took."""
    runs = f", summed in runs of {run} terms" if (run := products.get("three_pass_run")) else ""
    sentences = {
        "three_pass": f"Any FP32 products with weights that are stored in BF16 took three BF16 passes{runs}. "
        "That passed its canary against FP64.",
        "native_fp8": "FP8 products without blocks ran natively. That passed its canary against emulation.",
    }
    return [sentence for key, sentence in sentences.items() if products[key]]


def config_of(run: Run) -> str:
    """A regime of the user's own is stored in full, with fields that mean nothing where there is no training."""
    if not run.manifest["trains"] and (keys := without_training(run.config)) != run.config:
        return dump_yaml(keys).rstrip()
    try:
        return (run.path / CONFIG).read_text("utf-8", "replace").rstrip()
    except OSError:
        return f"# {CONFIG} is missing."


def _describe(fields: dict[str, Any], *, training: bool) -> str:
    try:
        return get_regime(fields).describe(training=training)
    except InputError:
        return "This version of precision_lab cannot spell it out. Its stored definition follows."


def _parts(key: str, value: Any) -> list[tuple[str, str]]:
    if key == "canaries" and value:
        failed = [
            (f"{c['name']} ({c['format']})", f"{c['got']}, not {c['expected']}") for c in value if not c["passed"]
        ]
        return [("", f"{len(value) - len(failed)} of {len(value)} passed"), *failed]
    parts = value if isinstance(value, dict) else {"": value}
    return [(name, _spell(part)) for name, part in parts.items() if part is not None and part != []]


def _spell(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
