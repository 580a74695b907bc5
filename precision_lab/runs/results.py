"""Reading stored runs into pandas."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from precision_lab.errors import DamagedRun, GateTripped, InputError, unknown
from precision_lab.runs.damage import UNREADABLE, cut_files, describe_damage
from precision_lab.runs.findings import Finding, Kind, as_html
from precision_lab.runs.manifest import Manifest
from precision_lab.runs.migration import upgraded_keys, upgraded_manifest
from precision_lab.runs.store import CONFIG, FORMAT_VERSION, MANIFEST, REPORT, SUMMARY
from precision_lab.runs.verdicts import headline_table, verdicts_of
from precision_lab.yaml_files import read_mapping


@dataclass(frozen=True)
class Run:
    """One stored run."""

    path: Path
    manifest: dict[str, Any] = field(repr=False)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def kind(self) -> str:
        """Its study, with the view that it took of it. Runs of one kind can stand in for one another."""
        study = self.manifest["study"]
        return f"{study} with view={self.manifest['view']}" if "view" in self.manifest else study

    @property
    def tables(self) -> list[str]:
        return self.manifest["tables"]

    @property
    def config(self) -> dict[str, Any]:
        """Its keys, with values as text. A damaged file gives none: `seq_len: 51` may be a cut 512."""
        if CONFIG in cut_files(self.path, self.manifest):
            return {}
        try:
            return upgraded_keys(read_mapping(self.path / CONFIG))
        except InputError:
            return {}

    @property
    def summary(self) -> pd.DataFrame:
        return self.table("summary")

    @property
    def findings(self) -> list[Finding]:
        """What the run showed, in plain sentences. They may name a token if the run had leave to quote."""
        return list(map(Finding.from_dict, self.manifest["findings"]))

    def findings_of(self, *kinds: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in kinds]

    @property
    def answer(self) -> list[Finding]:
        """The findings for a reader in a hurry: the answer, what qualifies it, and the commands to type next."""
        return self.findings_of(Kind.ANSWER, Kind.CAUTION, Kind.NEXT)

    @property
    def notes(self) -> list[Finding]:
        """The findings on method."""
        return self.findings_of(Kind.NOTE)

    @property
    def verdicts(self) -> dict[str, str]:
        """By regime or candidate. It is empty for a study that gives none."""
        name = headline_table(self.tables)
        return verdicts_of({name: self.table(name)})

    @property
    def shown(self) -> pd.DataFrame:
        """Every headline figure, as text."""
        return _as_frame(self.manifest["display"])

    @property
    def brief(self) -> pd.DataFrame:
        """The sorted table that the run printed, as text."""
        return _as_frame(self.manifest["brief"])

    @property
    def labels(self) -> dict[str, Any]:
        """The columns that mark this run's rows in a table of several."""
        swept = self.manifest["sweep"]
        return {
            "run": self.name,
            "experiment": self.manifest["experiment"],
            "device": self.manifest["device"]["kind"],
            "model": self.manifest.get("model", {}).get("name"),
            **{f"sweep.{key}": json.dumps(v) if isinstance(v, list | dict) else v for key, v in swept.items()},
        }

    def table(self, name: str) -> pd.DataFrame:
        if name not in self.tables:
            raise unknown("table", name, self.tables)
        try:
            return pd.read_parquet(self.path / f"{name}.parquet", page_checksum_verification=True)
        except PermissionError as error:
            raise DamagedRun(f"Cannot read {error.filename}: {error.strerror}.") from None
        except UNREADABLE:
            raise DamagedRun(f"The table {name!r} of {self.path} is missing or damaged.") from None

    def raise_if_tripped(self) -> None:
        """Raises `GateTripped` where the command line would exit with status 1."""
        if self.manifest["gate_tripped"]:
            raise GateTripped("\n".join([*self.answer, f"Stored in {self.path}"]))

    def _repr_html_(self) -> str:
        closing = Finding(f"Stored in {self.path}, where {REPORT} has the rest.")
        below = [*self.findings_of(Kind.NEXT)[:1], closing]
        return as_html(self.findings_of(Kind.ANSWER, Kind.CAUTION)) + self.brief.to_html() + as_html(below)


@dataclass(frozen=True)
class Results:
    """Finished runs, oldest first."""

    runs: Sequence[Run]

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Run:
        return self.runs[index]

    @property
    def summary(self) -> pd.DataFrame:
        return self.table("summary")

    def table(self, name: str) -> pd.DataFrame:
        """That table of every run that has one, behind `run`, `experiment`, `device` and `model` columns.

        A swept key gets a column too, named `sweep.KEY`.
        """
        known = dict.fromkeys(table for run in self.runs for table in run.tables)
        if self.runs and name not in known:
            raise unknown("table", name, known)
        frames = []
        for run in self.runs:
            try:
                if name in run.tables:
                    frames.append(_labelled(run, run.table(name)))
            except InputError as error:
                warnings.warn(f"Skipped: {error}", stacklevel=2)
        empty = pd.DataFrame(columns=["run", "experiment", "device", "model"])
        return pd.concat(frames, ignore_index=True) if frames else empty

    def raise_if_tripped(self) -> None:
        for run in self.runs:
            run.raise_if_tripped()


def load_results(path: str | os.PathLike[str] = "results") -> Results:
    """Every finished run in or below `path`. A warning names each that is unfinished, and each damaged file.

    A run is skipped if its manifest is damaged. Otherwise its sound tables can still be read.
    """
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"There is no folder {path}. Name the one that the runs were given as out=.")
    runs = []
    for folder in sorted({file.parent for name in (MANIFEST, CONFIG) for file in root.rglob(name)}):
        try:
            if _is_run(folder):
                runs.append(open_finished(folder))
        except InputError as error:
            warnings.warn(f"Skipped: {error}", stacklevel=2)
    for run in runs:
        if files := cut_files(run.path, run.manifest):
            warnings.warn(describe_damage(run.path, files), stacklevel=2)
    return Results(tuple(sorted(runs, key=lambda run: run.manifest["started"])))


def open_run(path: Path) -> Run:
    """The run in the folder `path`, finished or not."""
    if not _is_run(path):
        raise InputError(f"{path} is no run: it has no {MANIFEST}.")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format_version"]
        if version <= FORMAT_VERSION:
            manifest = upgraded_manifest(manifest, path / CONFIG)
            Manifest.model_validate(manifest)
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DamagedRun(describe_damage(path, [MANIFEST])) from None
    except OSError as error:
        raise DamagedRun(f"Cannot read {path / MANIFEST}: {error.strerror}.") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has run format {version}, and this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade precision_lab to read it."
        )
    return Run(path, manifest)


def open_finished(path: Path) -> Run:
    run = open_run(path)
    if (status := run.manifest["status"]) != "finished":
        raise InputError(f"{path} is not finished ({status}).")
    return run


def runs_in(path: Path) -> list[Run]:
    """The run in `path`, or else those in its folders, oldest first. They may be unfinished."""
    if not path.is_dir():
        raise InputError(f"There is no folder {path}. Name a run's own, or one that holds runs.")
    folders = [] if _is_run(path) else sorted(filter(_is_run, path.iterdir()))
    return sorted(map(open_run, folders or [path]), key=lambda run: run.manifest["started"])


def read_whole(run: Run) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """A finished run's sound tables, and the names of its damaged files."""
    tables, damaged = {}, cut_files(run.path, run.manifest)
    for name in run.tables:
        try:
            tables[name] = run.table(name)
        except DamagedRun:
            damaged.append(f"{name}.parquet")
    return tables, list(dict.fromkeys(damaged))


def _as_frame(stored: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(stored["data"], pd.Index(stored["index"], name=stored["title"]), stored["columns"])


def _is_run(path: Path) -> bool:
    """Even one that has lost its manifest. A config.yaml alone may be anyone's."""
    return os.path.lexists(path / MANIFEST) or all(os.path.lexists(path / name) for name in (CONFIG, SUMMARY))


def _labelled(run: Run, table: pd.DataFrame) -> pd.DataFrame:
    """A column that the table has already is kept as it is."""
    added = {key: value for key, value in run.labels.items() if key not in table}
    return table.assign(**added)[list(dict.fromkeys([*run.labels, *table.columns]))]
