"""The `report` verb: from runs that are stored already to a page outside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from precision_lab.errors import DISK_ERRNOS, DamagedRun, InputError
from precision_lab.report.differences import differences
from precision_lab.report.gallery import ChartsOf
from precision_lab.report.page import SIGNATURE, lettered, render
from precision_lab.runs.damage import describe_damage
from precision_lab.runs.interrupts import postponed
from precision_lab.runs.results import Run, open_finished, read_whole
from precision_lab.runs.store import CONFIG, MANIFEST, REPORT, write_whole


@dataclass(frozen=True)
class Export:
    page: Path
    runs: dict[str, Run]  # by letter
    differences: list[str]
    omissions: list[str]  # a sentence for each run that the page lacks, or shows in part


def export(folders: Sequence[str], out: str | None, charts_of: ChartsOf, *, quote: bool) -> Export:
    """Writes the page of all that is sound in `folders`."""
    paths = {path.resolve(): path for path in map(run_folder, folders)}
    sound, faults = [], {}
    for resolved, path in paths.items():
        try:
            sound.append(Run(resolved, open_finished(path).manifest))
        except InputError as error:
            faults[resolved] = error
    if not sound:
        is_damage = any(isinstance(error, DamagedRun) for error in faults.values())
        raise (DamagedRun if is_damage else InputError)(" ".join(map(str, faults.values())))

    runs, target = lettered(sound), _target(out)
    _write(target, render(sound, charts_of, left_out=[path.name for path in faults], quote=quote))
    omissions = [f"{error} It is left out." for error in faults.values()] + [
        f"{describe_damage(paths[run.path], files)} The page shows the rest."
        for run in sound
        if (files := read_whole(run)[1])
    ]
    return Export(target, runs, differences(runs), omissions)


def run_folder(folder: str) -> Path:
    if not (path := Path(folder).expanduser()).is_dir():
        raise InputError(
            f"There is no folder {folder}. Name a run's own, such as results/20250101-120000-train-1a2b3c."
        )
    if any(path.glob(f"*/{MANIFEST}")) and not (path / MANIFEST).exists():
        raise InputError(f"{folder} is a folder of runs. Name those that you want, or all with {Path(folder) / '*/'}.")
    return path


def _target(out: str | None) -> Path:
    target = Path(REPORT if out is None else out).expanduser()
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"out= names the page's file, as in out=comparison.html, and not {out!r}.")
    if not target.exists():
        return target
    if (target.parent / MANIFEST).exists() and (target.parent / CONFIG).exists():
        raise InputError(f"{target} belongs to a stored run, which is never overwritten. Choose another with out=.")
    if out is None and SIGNATURE.encode() not in target.read_bytes():
        raise InputError(f"{target} exists, and is no page of precision_lab's. Name the file to write with out=.")
    return target


def _write(target: Path, page: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with postponed():
            write_whole(target, page.encode())
    except OSError as error:
        if error.errno in DISK_ERRNOS:
            raise
        raise InputError(f"Cannot write {target}: {error.strerror}. Choose another file with out=.") from None
