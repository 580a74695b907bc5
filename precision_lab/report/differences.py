"""What a reader must be told before trusting a run, or setting it against another."""

from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any

from precision_lab.runs.results import Run

TEXTS = {"text": "The texts", "verify_text": "The unseen texts"}  # by their keys in a manifest

# These are compared by what they stand for, or change no result.
_COMPARED_ELSEWHERE = {"experiment", "study", "view", "model", *TEXTS, "regimes", "platform", "strict"}
_MOVE_NO_FIGURE = {"fail_on"}
_COMPARED_ELSEWHERE |= {"out", "store_tokens", "quote"}  # which say what is kept and shown
_COMPARED_ELSEWHERE |= {"device_memory", "three_pass", "native_fp8"}  # which go with the device


def about_conditions(run: Run) -> list[str]:
    """What in the way that it was made casts doubt on all of its figures."""
    manifest, sentences = run.manifest, []
    if not manifest["strict"]:
        sentences.append("This run was not strict: XLA may have skipped roundings that the regimes ask for.")
    if failed := [canary for canary in manifest["canaries"] if not canary["passed"]]:
        names = "; ".join(f"{canary['name']} ({canary['format']})" for canary in failed)
        sentences.append(f"The device failed these checks: {names}.")
    return [*sentences, *manifest["cautions"]]


def cautions(run: Run, damaged: Sequence[str] = ()) -> list[str]:
    sentences = about_conditions(run)
    if run.manifest["gate_tripped"]:
        sentences.append("Its fail_on gate tripped.")
    for file in damaged:
        if (table := file.removesuffix(".parquet")) != file:
            sentences.append(f"The table {table} is missing or damaged, and so is left out, with its figures.")
        else:
            sentences.append(f"Its {file} is missing or damaged.")
    return sentences


def differences(runs: Mapping[str, Run]) -> list[str]:
    """A sentence for each thing, the device aside, that is not the same in all of `runs`, given by letter."""
    manifests = {letter: run.manifest for letter, run in runs.items()}

    def each(pick: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        return {letter: value for letter, manifest in manifests.items() if (value := pick(manifest)) is not None}

    return [
        *_varying("The studies differ", {letter: run.kind for letter, run in runs.items()}),
        *_models(each(lambda manifest: manifest.get("model"))),
        *_by_key("The candidate {} differs in its fingerprint", each(_candidates)),
        *(sentence for key in TEXTS for sentence in _texts(TEXTS[key], each(methodcaller("get", key)))),
        *_regimes(each(lambda manifest: manifest["regimes"] or None)),
        *_by_key("{} is run differently", each(lambda manifest: manifest["execution"])),
        *_varying("FP32's products differ", each(_fp32_products)),
        *_varying("Strict rounding differs", each(lambda manifest: "on" if manifest["strict"] else "off")),
        *_by_key("The key {} differs", {letter: _settings(run) for letter, run in runs.items()}),
        *_varying("JAX's version differs", each(lambda manifest: manifest["versions"]["jax"])),
    ]


def _candidates(manifest: Mapping[str, Any]) -> dict[str, str]:
    return {name: candidate["fingerprint"] for name, candidate in manifest.get("candidates", {}).items()}


def _fp32_products(manifest: Mapping[str, Any]) -> str:
    has_bf16 = "BF16" in (manifest.get("model") or {}).get("stored_dtypes", ())
    return "three BF16 passes" if has_bf16 and manifest["products"]["three_pass"] else "the device's own"


def _models(models: Mapping[str, Mapping[str, Any]]) -> list[str]:
    if names := _varying("The models differ", {letter: model.get("name") for letter, model in models.items()}):
        prints = {model.get("fingerprint") for model in models.values()}
        return [f"{names[0]} Their sampled weights are the same."] if len(prints) == 1 and all(prints) else names
    for key in ("fingerprint", "revision", "parameters"):
        known = {letter: model[key] for letter, model in models.items() if model.get(key)}
        if sentences := _varying(f"The models differ in their {key}, though they share a name", known):
            return sentences
    return []


def _texts(subject: str, texts: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """By their tokens, since one name can stand for two texts, and two names for one."""
    if len({text["sha256"] for text in texts.values()}) < 2:
        return []
    spelt = {
        letter: f"{text['name']}, {text['tokens']:,} tokens, hash {text['sha256'][:7]}"
        for letter, text in texts.items()
    }
    if len({text["name"] for text in texts.values()}) == 1:
        return _varying(f"{subject} differ as the models read them, by content, tokenizer or windows", spelt)
    return _varying(f"{subject} differ", spelt)


def _regimes(regimes: Mapping[str, list[dict[str, Any]]]) -> list[str]:
    by_name = {letter: {fields["name"]: fields for fields in listed} for letter, listed in regimes.items()}
    sentences = _varying("The regimes differ", {letter: ", ".join(sorted(names)) for letter, names in by_name.items()})
    for name in dict.fromkeys(name for names in by_name.values() for name in names):
        definitions = {letter: fields[name] for letter, fields in by_name.items() if name in fields}
        sentences += _by_key("{}", definitions, opening=f"The regime {name} is defined differently, in its ")
    return sentences


def _settings(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.config.items() if key not in _COMPARED_ELSEWHERE | _MOVE_NO_FIGURE}


def _by_key(template: str, mappings: Mapping[str, Mapping[str, Any]], opening: str = "") -> list[str]:
    """Compares each key among the runs that have it. In a regime's definition, an absent key counts too."""
    keys = dict.fromkeys(key for mapping in mappings.values() for key in mapping)
    return [
        sentence
        for key in keys
        for sentence in _varying(
            opening + template.format(key),
            {letter: mapping.get(key) for letter, mapping in mappings.items() if opening or key in mapping},
        )
    ]


def _varying(opening: str, values: Mapping[str, Any]) -> list[str]:
    letters: dict[str, list[str]] = {}
    for letter, value in values.items():
        letters.setdefault(_spell(value), []).append(letter)
    listed = "; ".join(f"{value} ({', '.join(sharing)})" for value, sharing in letters.items())
    return [f"{opening}: {listed}."] if len(letters) > 1 else []


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_spell(value[key])}' for key in sorted(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spell, value))}]"
    return "unset" if value is None else str(value)
