"""The report: one HTML page that needs no other file, no script and no network."""

import html
import logging
import string
from collections.abc import Mapping, Sequence
from typing import Any

import markupsafe
import numpy as np
import pandas as pd

from precision_lab import __version__
from precision_lab.errors import InputError, plain
from precision_lab.numerics.formats import FORMATS
from precision_lab.report import provenance
from precision_lab.report.colours import one_palette
from precision_lab.report.differences import cautions, differences
from precision_lab.report.gallery import ChartsOf, Tables, exhibits
from precision_lab.report.labels import differing
from precision_lab.report.markup import TEMPLATES, fill
from precision_lab.report.quoting import asked_to_quote, to_pass_on, withholds_text
from precision_lab.report.tables import Headline, headlines, listing
from precision_lab.runs.findings import Finding, Kind
from precision_lab.runs.results import Run, read_whole
from precision_lab.runs.verdicts import FAR_OFF, SEVERITY, verdicts_of

log = logging.getLogger(__name__)

MOST_RUNS = 12
_OPENING = 4  # findings of the answer
SIGNATURE = '<meta name="generator" content="precision_lab">'


def lettered(runs: Sequence[Run]) -> dict[str, Run]:
    if not 0 < len(runs) <= MOST_RUNS:
        raise InputError(f"A page takes 1 to {MOST_RUNS} runs, not {len(runs)}. For more, use load_results().")
    return dict(zip(string.ascii_uppercase, runs, strict=False))


def render(runs: Sequence[Run], charts_of: ChartsOf, left_out: Sequence[str] = (), *, quote: bool = False) -> str:
    """The page of one run, or of several side by side. It shows nothing but what they stored.

    `left_out` names the runs that were asked for as well, and could not be opened. `quote` shows the user's own text.
    """
    by_letter = lettered([to_pass_on(run, quote=quote) for run in runs])
    stored = {letter: read_whole(run) for letter, run in by_letter.items()}
    with one_palette(tables["summary"] for tables, _ in stored.values() if "summary" in tables):
        return _filled(by_letter, stored, charts_of, left_out)


def _filled(
    by_letter: Mapping[str, Run],
    stored: Mapping[str, tuple[Tables, list[str]]],
    charts_of: ChartsOf,
    left_out: Sequence[str],
) -> str:
    """`stored` has each run's sound tables, and the names of its damaged files."""
    runs, labels = list(by_letter.values()), _labels(by_letter)
    charts = {letter: charts_of(run.manifest["study"]) for letter, run in by_letter.items()}
    return fill(
        TEMPLATES / "page.html",
        signature=markupsafe.Markup(SIGNATURE),
        version=__version__,
        title=", ".join(dict.fromkeys(str(run.manifest["experiment"]) for run in runs)),
        runs=by_letter,
        several=len(runs) > 1,
        labels=labels,
        facts={letter: _facts(run.manifest) for letter, run in by_letter.items()},
        verdicts={letter: _badges(tables) for letter, (tables, _) in stored.items()},
        findings={letter: _sections(run) for letter, run in by_letter.items()},
        left_out=left_out,
        withheld=[letter for letter, run in by_letter.items() if withholds_text(run)],
        differences=differences(by_letter),
        cautions={letter: cautions(run, stored[letter][1]) for letter, run in by_letter.items()},
        exhibits=list(exhibits({letter: (charts[letter], tables) for letter, (tables, _) in stored.items()}, labels)),
        other_names=[
            *(fmt.name for fmt in FORMATS),
            *(name for run in runs for name in run.manifest.get("candidates", {})),
            *(finding.row for run in runs for finding in run.findings if finding.row),
        ],
        briefs={letter: _briefs(letter, run.manifest) for letter, run in by_letter.items()},
        headlines=headlines({k: run.manifest["display"] for k, run in by_letter.items()}),
        listings={letter: [listing(*item) for item in tables.items()] for letter, (tables, _) in stored.items()},
        definitions=provenance.definitions(by_letter),
        records=provenance.records(by_letter),
        configs={letter: provenance.config_of(run) for letter, run in by_letter.items()},
    )


def render_or_excuse(run: Run, charts_of: ChartsOf) -> str:
    """For the end of a run, whose results must be stored even if its page cannot be made."""
    quote = asked_to_quote(run)
    try:
        return render([run], charts_of, quote=quote)
    except Exception as error:
        excuse = plain(f"The report could not be made ({type(error).__name__}: {error}). The run's tables are whole.")
        log.warning("warning: %s", excuse)
        findings = to_pass_on(run, quote=quote).findings
        lines = "".join(f"<p>{html.escape(plain(line))}</p>" for line in [*findings, excuse])
        return f'<!doctype html><meta charset="utf-8">{SIGNATURE}<title>precision_lab</title>{lines}\n'


def _badges(tables: Tables) -> list[tuple[str, str, int]]:
    """Each row's name, its verdict in words, and the rank of that. A finite KL does not look like a NaN."""
    summary = tables.get("summary", pd.DataFrame())
    finite = (
        set(summary.regime[np.isfinite(summary.kl_mean)]) if {"regime", "kl_mean", "positions"} <= set(summary) else ()
    )
    return [
        (name, FAR_OFF, SEVERITY["degraded"])
        if verdict == "broken" and name in finite
        else (name, verdict, SEVERITY[verdict])
        for name, verdict in verdicts_of(tables).items()
    ]


def _sections(run: Run) -> dict[str, list[Finding]]:
    """Its findings, by their place on the page. Few stand above the first figure."""
    answer, steps = run.findings_of(Kind.ANSWER), run.findings_of(Kind.NEXT)
    return {
        "opening": [*answer[:_OPENING], *run.findings_of(Kind.CAUTION)],
        "details": [*steps[:1], *answer[_OPENING:], *run.findings_of(Kind.DETAIL), *steps[1:]],
        "method": [*run.notes, *map(Finding, provenance.about_method(run.manifest))],
    }


def _labels(runs: Mapping[str, Run]) -> dict[str, str]:
    """By letter, what sets a run apart from the others, which may be nothing."""
    parts = differing(pd.DataFrame([run.labels for run in runs.values()], index=list(runs)))
    return {letter: " · ".join(values) for letter, values in parts.items()}


def _briefs(letter: str, manifest: Mapping[str, Any]) -> list[Headline]:
    """The table that the run printed, unless the page has that already."""
    return [] if manifest["brief"] == manifest["display"] else headlines({letter: manifest["brief"]})


def _facts(manifest: Mapping[str, Any]) -> dict[str, str | None]:
    text = manifest.get("text") or {}
    return {
        "Model": (manifest.get("model") or {}).get("name"),
        "Text": text.get("name") and provenance.text_heading(text),
        "Device": manifest["device"]["kind"],
        "Swept": ", ".join(provenance.swept(manifest)),
        "Emulated": ", ".join(provenance.emulated(manifest)),
        "Started": f"{manifest['started'][:16].replace('T', ' ')} UTC",
    }
