"""From run formats 1 and 2 to format 3. No other module knows that there were older formats.

A run is upgraded in memory as it is opened. Its files stay as they are, until `resume` stores the upgraded manifest.
Format 1 grew without a new number, so each step here looks for what a run lacks. Tables and checkpoints need no step:
a figure is drawn, and a column compared, for the runs that have it.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from precision_lab.errors import InputError
from precision_lab.yaml_files import read_mapping

Fields = dict[str, Any]

# These were studies of their own, and are now views of `kl_vs_fp32`.
_VIEWS = {"format_ladder": "bits", "kl_by_position": "positions"}

# What a run of format 1 meant by leaving a field out.
_UNSTATED: Fields = {
    "sweep": {},
    "products": {"three_pass": False, "three_pass_run": None, "native_fp8": False},
    "tables": [],
    "display": {"title": None, "index": [], "columns": [], "data": []},
    "findings": [],
    "notes": 0,
    "gate_tripped": False,
}

_LITERAL = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""  # a string as Python prints it
# Two findings named a token of the user's: a massive activation's, and an engine's worst.
_NAMED_TOKEN = re.compile(rf"(at position \d+) \({_LITERAL}\)|(The worst token), {_LITERAL},")

_CODE = "\n    "  # what set a finding's code apart from its sentence
_IN_DOUBT = re.compile(r"\S+ is (unverified|tight)\b")
_ANSWERS = 3  # of the findings at the start, which were the verdicts
_TRAINING_STUDIES = ("train", "finetune", "grad_underflow", "throughput", "underflow_table")

_UNPAIRED = (
    "This run predates paired verdicts, so it may call a clear difference within the spread, and a task's metrics in "
    "it are means over batches. Run it anew."
)


def upgraded_keys(keys: Mapping[str, Any]) -> Fields:
    """Of a run's `config.yaml`, or of any experiment's file: neither says which release it was written for."""
    study = str(keys.get("study")).strip().lower()
    if study in _VIEWS:
        return {**keys, "study": "kl_vs_fp32", "view": _VIEWS[study]}
    return dict(keys)


def upgraded_manifest(stored: Fields, config: Path) -> Fields:
    """`config` is the run's `config.yaml`."""
    manifest = stored
    if manifest["format_version"] == 1:
        manifest = _in_format_2(manifest, config)
    if manifest["format_version"] == 2:
        manifest = _in_format_3(manifest)
    return manifest


def _in_format_3(stored: Fields) -> Fields:
    """Findings were strings, whose layout and first words said what they were. There was one printed table."""
    if not isinstance(stored["findings"], list):
        raise TypeError("Findings are a list.")
    rows = {*(regime["name"] for regime in stored["regimes"]), *stored.get("candidates", ())}
    findings = []
    for number, text in enumerate(stored["findings"]):
        sentence, _, code = text.partition(_CODE)
        finding = {"kind": _kind_of(sentence, number, stored), "sentence": sentence, "code": code.replace(_CODE, "\n")}
        if (first_word := sentence.split(" ")[0].rstrip(":")) in rows:
            finding["row"] = first_word
        if quoted := stored["quoting"].get(str(number)):
            finding["quoted"] = quoted
        findings.append(finding)
    kept = {key: value for key, value in stored.items() if key not in ("quoting", "notes")}
    trains = stored["study"] in _TRAINING_STUDIES
    return kept | {"findings": findings, "brief": stored["display"], "trains": trains, "format_version": 3}


def _kind_of(sentence: str, number: int, stored: Fields) -> str:
    if number >= len(stored["findings"]) - stored["notes"]:
        return "note"
    if sentence.startswith("Next, "):
        return "next"
    texts = [stored[key]["name"] for key in ("text", "verify_text") if key in stored]
    if _IN_DOUBT.match(sentence) or any(sentence.startswith(f"In {name}, ") for name in texts):
        return "caution"
    return "answer" if number < _ANSWERS else "detail"


def _in_format_2(stored: Fields, config: Path) -> Fields:
    manifest = upgraded_keys(stored | {key: value for key, value in _UNSTATED.items() if key not in stored})
    manifest |= _split_quotes(manifest["findings"])
    manifest["display"] = _unpadded(manifest["display"])
    for key in stored.keys() & {"text", "verify_text"}:
        manifest[key] = _counted(stored[key], stored["study"])
    if "text" in stored and stored["study"] == "finetune":
        manifest["reading"] = _reading(stored["text"])
    if manifest["sweep"] and "sweep_id" not in stored:
        manifest["sweep_id"] = _sweep_id(manifest["sweep"], config)
    is_unpaired = "seeds" in manifest["tables"] and "notes" not in stored  # both came with the second release
    return manifest | {"cautions": [_UNPAIRED] if is_unpaired else [], "format_version": 2}


def _split_quotes(findings: list[str]) -> Fields:
    """Each finding had one form, which might name a token."""
    if not isinstance(findings, list):
        raise TypeError("Findings are a list.")
    plain = [_NAMED_TOKEN.sub(r"\1\2", finding) for finding in findings]
    quoting = {str(number): finding for number, finding in enumerate(findings) if finding != plain[number]}
    return {"findings": plain, "quoting": quoting}


def _unpadded(display: Fields) -> Fields:
    """Labels that repeat were told apart by trailing spaces."""
    return display | {"index": [label.rstrip() if isinstance(label, str) else label for label in display["index"]]}


def _counted(text: Fields, study: str) -> Fields:
    """Only the tokens read were counted. A conversation that was cut is as long as the limit that cut it."""
    missing = {"scored_tokens": None if study == "greedy_divergence" else text["tokens"]}
    if text.get("cut_chats"):
        missing["chat_limit"] = text["longest_window"]
    return text | {key: value for key, value in missing.items() if key not in text}


def _reading(text: Fields) -> Fields:
    """A finetuning run must go on with the very tokens that it began with.

    The first release did not close an encoder's half of a window, and neither release parsed a tool call's arguments.
    """
    return {"closes_sources": "scored_tokens" in text, "parses_arguments": "chat_limit" in text}


def _sweep_id(swept: Fields, config: Path) -> str:
    """One command gave all its runs the same swept keys, and the same values for all others."""
    keys: Fields = {}
    with contextlib.suppress(InputError):  # the damage is reported where the run is read
        keys = read_mapping(config)
    varying = {key.partition(".")[0] for key in swept}
    command = [sorted(swept), {key: value for key, value in keys.items() if key not in varying}]
    return hashlib.sha256(json.dumps(command, sort_keys=True).encode()).hexdigest()[:8]
