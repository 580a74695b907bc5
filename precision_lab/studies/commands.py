"""The next command to type, made so that it asks about the same model and text as the run that suggests it."""

import itertools
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

from precision_lab.analysis.budgets import FEWEST_POSITIONS
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.presets import abridge
from precision_lab.numerics.regime import Regime
from precision_lab.runs.findings import Finding
from precision_lab.runs.store import RunFolder, as_file_name
from precision_lab.studies.experiments import as_typed, get_experiment
from precision_lab.studies.keys import CandidateKeys, Hosts, Mesh, StudyConfig

TEXT_KEYS = ("text", "text_field", "encoding", "max_tokens", "seq_len")
_CARRIED = (
    *("model", *TEXT_KEYS, "store_tokens", "quote", "kv_cache", "view", "kl_budget", "headroom"),
    *("platform", "strict", "native_fp8", "three_pass", "device_memory", "out"),
)

_Naming = Callable[[Regime], Any]


class NextStep(Finding):
    """It keeps its keys, since only a run that is being stored can give each regime a file."""

    keys: Mapping[str, Any]

    @classmethod
    def to_run(cls, sentence: str, keys: Mapping[str, Any], naming: _Naming = abridge) -> Self:
        words = [f"{key}={as_typed(_spec(value, naming))}" for key, value in keys.items()]
        step = cls(sentence, f"python -m precision_lab run {shlex.join(words)}")
        step.keys = keys
        return step


def next_step(
    purpose: str, experiment: str, after: StudyConfig | None = None, *, leaving: Collection[str] = (), **keys: Any
) -> NextStep:
    """A finding that ends in a command. Regimes and candidates among `keys` are given as the objects.

    It takes from `after` the keys whose defaults in `experiment` differ, but for those that it is `leaving` behind.
    """
    carried = _carried(after, experiment, leaving) if after else {}
    if kv_cache := carried.get("kv_cache"):
        keys = {key: _without_cache(value, kv_cache) for key, value in keys.items()}
    return NextStep.to_run(f"Next, {purpose}:", {"exp": experiment, **carried, **keys})


def check_the_weights(after: StudyConfig) -> NextStep:
    """The next step where FP32 itself is not finite."""
    return next_step("look for weights that are not finite", "checkpoint_audit", after)


def find_a_fix(base: Regime, after: StudyConfig, positions: int, **keys: Any) -> NextStep:
    """A text of too few scored `positions` is left behind, since no search on it could pass."""
    leaving = TEXT_KEYS if positions < FEWEST_POSITIONS else ()
    return next_step(f"find the cheapest fix for {base.name}", "find_policy", after, leaving=leaving, base=base, **keys)


def rules_can_mend(regime: Regime) -> bool:
    """Whether FP32 for every part would make it FP32. No rule reaches stored weights, outputs or a device's default."""
    is_stored_wide = min(regime.param_format.bits, regime.output_format.bits) >= FP32.bits
    return is_stored_wide and regime.matmul_precision == "highest"


def with_regime_files(steps: Sequence[str], given: Mapping[Regime, str], folder: RunFolder) -> list[str]:
    """The commands name each regime that is no preset by the file that was `given`, or by one written in `folder`."""
    files, taken = dict(given), set()

    def naming(regime: Regime) -> str:
        if regime not in files and isinstance(preset := abridge(regime), str):
            return preset
        if regime not in files:
            stem = as_file_name(regime.name).lower()
            stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            name = next(name for name in map("{}.regime.yaml".format, stems) if name not in taken)
            folder.write(name, regime.to_yaml().encode())
            taken.add(name)
            files[regime] = str(folder.path / name)
        return files[regime]

    return [NextStep.to_run(step.sentence, step.keys, naming) if isinstance(step, NextStep) else step for step in steps]


def _carried(after: StudyConfig, experiment: str, leaving: Collection[str]) -> dict[str, Any]:
    earlier, defaults = dict(after), dict(get_experiment(experiment).jobs({})[0].config)
    shared = [key for key in _CARRIED if key in earlier and key in defaults and key not in leaving]
    carried = {key: earlier[key] for key in shared if earlier[key] != defaults[key]}
    if earlier.get("fail_on"):  # a gate's folder is compared with a baseline, and should hold nothing else
        carried.pop("out", None)
    if "verify_text" in defaults and earlier.get("text", "").lower() == defaults["verify_text"]:
        carried["verify_text"] = "bundled:passages"  # a search may not be verified on the text that it read
    if "mesh" in defaults and earlier.get("hosts") == Hosts():  # one process cannot make the mesh of several
        carried |= {
            f"mesh.{axis}": getattr(earlier["mesh"], axis) for axis in earlier["mesh"].changed(Mesh.model_fields)
        }
    return carried


def _without_cache(value: Any, kv_cache: str) -> Any:
    """As the user gave it, before the key `kv_cache` was laid over it."""
    if isinstance(value, list | tuple):
        return [_without_cache(item, kv_cache) for item in value]
    if isinstance(value, CandidateKeys):
        return value.model_copy(update={"kv_cache": None})
    if isinstance(value, Regime) and value.kv_cache == kv_cache:
        return value.model_copy(update={"name": value.name.removesuffix(f"+{kv_cache}"), "kv_cache": None})
    return value


def _spec(value: Any, naming: _Naming) -> Any:
    if isinstance(value, list | tuple):
        return [_spec(item, naming) for item in value]
    if isinstance(value, CandidateKeys):
        changed = {key: _spec(getattr(value, key), naming) for key in value.changed(CandidateKeys.model_fields)}
        return changed if len(changed) > 1 else value.model
    return naming(value) if isinstance(value, Regime) else value
