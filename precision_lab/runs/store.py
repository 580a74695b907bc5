"""Writing a run's folder. The manifest says `finished` only once everything else is on disk."""

import contextlib
import datetime
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from precision_lab.errors import DISK_ERRNOS, DiskFault, InputError

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
CONFIG = "config.yaml"
SUMMARY = "summary.csv"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
ROLLOUTS = "rollouts.jsonl"

_NO_TABLE: dict[str, Any] = {"title": None, "index": [], "columns": [], "data": []}
# Every manifest has these from the start, so that no reader need ask whether it does.
_BLANK: dict[str, Any] = {
    "sweep": {},
    "tables": [],
    "display": _NO_TABLE,  # every headline figure, for the report
    "brief": _NO_TABLE,  # the one sorted table that a terminal prints
    "findings": [],  # only the field `quoted` of one may hold the user's text
    "trains": False,  # whether optimizers and loss scales have any part in it
    "cautions": [],
    "gate_tripped": False,
}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, out: str, experiment: str, config_yaml: str, manifest: Mapping[str, Any]) -> "RunFolder":
        """A new folder in `out`, marked as running. No other run can be given the same one."""
        now = datetime.datetime.now(datetime.UTC)
        folder = cls(Path(out).expanduser() / f"{now:%Y%m%d-%H%M%S}-{as_file_name(experiment)}-{secrets.token_hex(3)}")
        try:
            folder.path.mkdir(parents=True)
        except OSError as error:
            if error.errno in DISK_ERRNOS:
                raise
            raise InputError(f"Cannot make a folder in {out}: {error.strerror}. Choose another with out=.") from None
        try:
            folder.write(CONFIG, config_yaml.encode())
            header = {"format_version": FORMAT_VERSION, "status": "running", "experiment": experiment}
            started = {"started": now.isoformat(timespec="milliseconds"), "config_sha256": folder.config_sha256()}
            folder._write_manifest({**header, **started, **_BLANK, **manifest})
        except BaseException:
            shutil.rmtree(folder.path, ignore_errors=True)  # with no manifest it would pass for a damaged run
            raise
        return folder

    def manifest(self) -> dict[str, Any]:
        try:
            return json.loads((self.path / MANIFEST).read_bytes())
        except OSError as error:
            raise DiskFault(error.errno, error.strerror, error.filename) from None

    def config_sha256(self) -> str:
        return digest_of(self.path / CONFIG)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other processes out. The system lets go when this one ends, even by SIGKILL."""
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"{self.path} is still running in another process. Wait for it, or stop it.") from None
        except OSError as error:
            raise DiskFault(error.errno, error.strerror, str(self.path)) from None
        with lock:
            yield

    def update(self, **fields: Any) -> None:
        self._write_manifest(self.manifest() | fields)

    def finish(
        self, tables: Mapping[str, pd.DataFrame], report: Callable[[dict[str, Any]], str] | None = None, **fields: Any
    ) -> None:
        """`report` makes the page from the final manifest, once the tables can be read."""
        for name, table in tables.items():
            self.write(f"{name}.parquet", table.to_parquet(index=False, write_page_checksum=True))
        inert = tables["summary"].map(_inert).rename(columns=_inert)
        self.write(SUMMARY, inert.to_csv(index=False, na_rep="NaN").encode())
        manifest = self.manifest() | fields | {"tables": list(tables), "status": "finished"}
        if report:
            self.write(REPORT, report(json.loads(json.dumps(manifest))).encode())  # as it will be read back
        self._write_manifest(manifest)

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)

    def _write_manifest(self, manifest: Mapping[str, Any]) -> None:
        self.write(MANIFEST, json.dumps(manifest, indent=2, allow_nan=False).encode() + b"\n")


@dataclass(frozen=True)
class UnwrittenFolder(RunFolder):
    """The run's folder as a host that is not its writer has it. The manifest is in memory, and nothing is stored."""

    held: dict[str, Any]

    def manifest(self) -> dict[str, Any]:
        return dict(self.held)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        yield

    def finish(
        self, tables: Mapping[str, pd.DataFrame], report: Callable[[dict[str, Any]], str] | None = None, **fields: Any
    ) -> None:
        self.update(**fields, tables=list(tables), status="finished")

    def write(self, name: str, content: bytes) -> None:
        pass

    def _write_manifest(self, manifest: Mapping[str, Any]) -> None:
        self.held.update(json.loads(json.dumps(manifest)))


def write_whole(path: Path, content: bytes) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(3)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # which names no file, or the partial one
        raise DiskFault(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()  # on a full disk, this makes room for the manifest to say so


def as_file_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:64]


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text such as `=1+1`. The Parquet tables keep it as it is."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def digest_of(file: Path) -> str:
    """The same where Git has checked the file out with Windows' line endings."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
