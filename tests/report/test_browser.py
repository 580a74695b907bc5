import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import precision_lab as pl
from precision_lab.report.page import render
from precision_lab.runs.verdicts import FAR_OFF
from precision_lab.studies.experiments import charts_of, list_studies

# The page allows no script, so it is measured from outside, in frames of a desktop's and a phone's width.
HARNESS = """<!doctype html><meta charset="utf-8"><pre id="found"></pre>
<iframe width="1100" srcdoc="{page}"></iframe><iframe width="390" srcdoc="{page}"></iframe>
<script>
onload = () => found.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {{
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(details => details.open = true);
  const isCut = text => {{
    const inner = text.getBoundingClientRect(), outer = text.ownerSVGElement.getBoundingClientRect();
    return Math.max(outer.left - inner.left, inner.right - outer.right, outer.top - inner.top) > 2;
  }};
  return {{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    figures: all("figure svg").filter(svg => svg.getBoundingClientRect().height > 60).length,
    cut: all("svg text").filter(isCut).map(text => text.textContent),
    scripts: page.scripts.length,
    fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    passage: page.querySelector(".passage").innerText,
    shades: new Set(all(".passage span").map(span => getComputedStyle(span).backgroundColor)).size,
  }};
}}));
</script>"""
FIRST_SCREEN = """<!doctype html><meta charset="utf-8"><pre id="found"></pre>{frames}
<script>
onload = () => found.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame =>
  [...frame.contentDocument.querySelectorAll("#findings .verdicts li, #findings .findings li")]
    .filter(item => item.getBoundingClientRect().bottom <= frame.height)
    .map(item => item.innerText.split("\\n")[0].trim())));
</script>"""
SCREENS = [(1280, 600), (375, 550)]  # what a small laptop's browser and a small phone's leave to the page
PUBLISHED = Path(__file__).parents[2] / "results/published"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)


def measured(harness, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert browser, "Install Chromium, and put it on PATH."
    (tmp_path / "harness.html").write_text(harness, "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, (tmp_path / "harness.html").as_uri()], capture_output=True, check=True, timeout=180)
    return json.loads(html.unescape(re.search('<pre id="found">(.*?)</pre>', dom.stdout.decode())[1]))


@pytest.mark.browser
def test_a_page_with_every_figure_lays_out_in_chromium(samples, awkward, tmp_path):
    named = samples.renamed(awkward, awkward)
    studies = ["format_ladder", "train", "grad_underflow", "accumulation", "activation_audit", "find_policy"]
    others = [samples.store(samples.of(study), study) for study in studies]
    runs = [samples.store(named, model={"name": awkward[0]}, findings=awkward), *others]
    desktop, phone = measured(HARNESS.format(page=html.escape(render(runs, charts_of, quote=True))), tmp_path)
    for found in (desktop, phone):
        assert "".join(awkward[:-1]) in found.pop("passage")
        assert found == {"overflow": 0, "figures": 12, "cut": [], "scripts": 0, "fetched": 0, "shades": 7}


@pytest.mark.browser
def test_each_studys_answer_is_on_the_first_screen(tmp_path):
    own = pl.compare(lambda x: x * 1000, np.float32([1, 100]), logits=False).save(tmp_path)
    runs = [*pl.load_results(PUBLISHED), own]
    assert {run.manifest["study"] for run in runs} >= set(list_studies()) - {"finetune"}  # whose page is train's
    frames = "".join(
        f'<iframe width="{width}" height="{height}" srcdoc="{html.escape(page)}"></iframe>'
        for page in (render([run], lambda study: [], quote=True) for run in runs)
        for width, height in SCREENS
    )
    found = measured(FIRST_SCREEN.format(frames=frames), tmp_path)
    for run, visible in zip([run for run in runs for _ in SCREENS], found, strict=True):
        expected = [f"{name} {verdict}" for name, verdict in run.verdicts.items()] + [run.findings[0].sentence]
        badges = [text.replace(FAR_OFF, "broken") for text in visible[: len(run.verdicts)]]
        assert [" ".join(text.split()) for text in expected] == [*badges, visible[len(badges)]], run.name
