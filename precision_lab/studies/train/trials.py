"""What `train` and `finetune` share: a trial for each regime and seed, and the tables of them all."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from precision_lab.analysis.seeds import compare_seeds
from precision_lab.data.corpus import hold_out
from precision_lab.data.windows import Window, count_predicted, describe_windows
from precision_lab.devices.compiler import Backend
from precision_lab.devices.memory import Need, require_both
from precision_lab.errors import InputError
from precision_lab.profiling.footprints import check_training
from precision_lab.progress import announce
from precision_lab.runs.store import CHECKPOINTS, CONFIG, as_file_name
from precision_lab.runs.verdicts import trips, verdicts_of
from precision_lab.studies.base import Context, Outcome, agree_on_inputs
from precision_lab.studies.train.findings import brief, display, findings, next_steps, notes
from precision_lab.studies.train.keys import OBJECT, TrainingConfig
from precision_lab.studies.train.replay import Replay, Replays
from precision_lab.studies.train.replay_findings import about_replays, replay_columns
from precision_lab.training.loop import Trainer
from precision_lab.training.tasks import Problem

# The columns of the tables that are empty where nothing was measured.
_COLUMNS = {
    "steps": "step loss loss_scale skipped grad_norm learning_rate",
    "underflow": "step loss_scale kind scope nonzero to_zero_fraction subnormal_fraction overflow_fraction "
    "relative_error cosine",
    "updates": "step scope updates erased_fraction",
}
_MOMENTS = {"adamw": 2, "sgd": 1, "muon": 1, "lion": 1}  # that an optimizer keeps for each weight, at the least
# What may not change while a run is under way. A text's tokens are all that training sees of it.
_PINNED = {"model": ("revision", "parameters", "fingerprint"), "text": ("sha256",)}


def split_text(
    windows: Sequence[Window], name: str, eval_tokens: int
) -> tuple[list[Window], list[Window], dict[str, Any]]:
    """The windows to train on, those held out, and the text's identity."""
    train, held_out = hold_out(windows, eval_tokens)
    held_out_tokens = sum(len(window.text) for window in held_out)
    counts = {"scored_tokens": count_predicted(windows), "held_out_tokens": held_out_tokens}
    return train, held_out, describe_windows(windows, name) | counts


def run_trials(
    problem: Problem, config: TrainingConfig, context: Context, smaller: str = "Take a smaller model"
) -> Outcome:
    """`smaller` is the way out where memory is short."""
    _check_room(problem, config, context.backend, smaller)
    trainer = Trainer(problem, config, context.backend, config.stats_every)
    for regime in config.regimes:
        regime.check_rules(problem.sites)
    if len({as_file_name(regime.name).lower() for regime in config.regimes}) < len(config.regimes):
        raise InputError("Two regimes have names so alike that they would share a folder. Rename one.")
    _pin(problem.identity, context)

    total = len(config.regimes) * len(config.seeds) * config.steps
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in ("summary", *_COLUMNS)}
    replays = Replays(trainer, problem, config.steps, config.tolerance)
    for regime in config.regimes:
        for seed in config.seeds:
            name, labels = f"{as_file_name(regime.name)}-seed{seed}", {"regime": regime.name, "seed": seed}
            announce(f"training {regime.name}, seed {seed}")
            trial = trainer.train(
                regime,
                seed,
                folder=context.folder.path / CHECKPOINTS / name,
                export_to=context.folder.path / "models" / name,
                checkpoint_every=config.checkpoint_every,
                tick=lambda steps: context.progress(steps / total),
            )
            announce(f"checking {regime.name}, seed {seed}")
            replay = replays.after(regime, seed, trial, context.folder.path / CHECKPOINTS / name)
            exported = {"export": f"models/{name}"} if problem.export else {}
            rows["summary"].append(labels | (trial.result or {}) | replay_columns(replay) | exported)
            for table in _COLUMNS:
                rows[table] += [labels | row for row in getattr(trial, table)]

    fixes = _store_fixes(replays.made, context)
    summary = pd.DataFrame(rows["summary"])
    tables = {name: pd.DataFrame(rows[name], columns=["regime", "seed", *_COLUMNS[name].split()]) for name in _COLUMNS}
    tables = {"summary": summary, "seeds": compare_seeds(summary, config.tolerance), **tables}
    can_rerun = problem.identity["model"]["name"] != OBJECT
    return Outcome(
        tables=tables,
        display=display(tables),
        brief=brief(tables["seeds"]),
        answer=findings(tables, about_replays(replays.made, fixes)),
        next_steps=next_steps(tables, config, str(context.folder.path / CONFIG), fixes) if can_rerun else [],
        notes=notes(tables, has_own_optimizer=problem.optimizer is not None),
        identity=problem.identity,
        gate_tripped=trips(verdicts_of(tables), config.fail_on),
        trains=True,
    )


def _store_fixes(replays: Sequence[Replay], context: Context) -> dict[str, Path]:
    """By the name of the regime that failed. The first is `regime.yaml`."""
    paths: dict[str, Path] = {}
    for replay in replays:
        if replay.fix:
            name = f"regime-{as_file_name(replay.regime.name)}.yaml" if paths else "regime.yaml"
            context.folder.write(name, replay.fix.regime.to_yaml().encode())
            paths[replay.regime.name] = context.folder.path / name
    return paths


def _check_room(problem: Problem, config: TrainingConfig, backend: Backend, smaller: str) -> None:
    if (rows := config.microbatch_size) % backend.partitioner.data:
        raise InputError(
            f"mesh.data={backend.partitioner.data} must divide a microbatch, of {rows}. Change batch_size."
        )
    check_training(
        backend,
        problem.identity["model"]["parameters"],
        moments=0 if problem.optimizer else _MOMENTS.get(config.optimizer, 0),
        way_out=f"{smaller}, or split it with mesh.model.",
        measured=config.stats_every is not None,
    )
    outputs = Need(problem.held_out_bytes, "the model's outputs on all of held_out", "Hold out fewer examples.")
    require_both(backend.device, [outputs], [outputs])


def _pin(identity: Mapping[str, Any], context: Context) -> None:
    """Records the model and the data before the first step, and holds a resumed run to them."""
    agree_on_inputs(context.backend, identity)
    manifest = context.folder.manifest()
    for key, now in identity.items():
        if key in manifest and any(now.get(name) != manifest[key].get(name) for name in _PINNED[key]):
            raise InputError(f"The {key} ({now['name']}) has changed since this run began. Restore it, or run anew.")
    context.folder.update(**identity)
