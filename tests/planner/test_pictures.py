"""A plan's page, as headless Chromium shows it."""

import dataclasses
import html
import json
import re
import shutil
import subprocess

import pytest

import keras_dtensor as kd

from ..support import SQUARE
from .models import rows, wide

pytestmark = pytest.mark.engines("jax")

HOSTILE = '<img src=x onerror="document.title=1"><b>&amp;'
PROBE = """<script>
const box = (e) => e.getBoundingClientRect(), all = (s) => [...document.querySelectorAll(s)];
const tiles = (e) => [...e.querySelectorAll(".tile")].map((t) => [t.innerText, box(t).x, box(t).y]);
document.body.dataset.seen = JSON.stringify({
    text: document.body.innerText,
    foreign: all("img, b, link, iframe, [src], [href]").length + all("script").length - 1,
    mesh: tiles(all("#mesh")[0]),
    sections: Object.fromEntries(
        all("section").map((s) => [s.querySelector("code").innerText, tiles(s)])),
    used: all(".bar > div:not(.limit)").reduce((sum, e) => sum + box(e).width, 0),
    limit: box(all(".limit")[0]).x - box(all(".bar")[0]).x,
    costliest: all("#collectives tr")[1].innerText,
});
</script>"""


def seen_in_chromium(path):
    browser = shutil.which("chromium")
    if browser is None:
        pytest.skip("needs chromium, which .ci/run installs")
    path.write_text(path.read_text() + PROBE)
    flags = """--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --disable-quic --dump-dom"""
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [browser, *flags.split(), offline, f"--user-data-dir={path.parent}", path.as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r'data-seen="(.*?)"', page)[1]))


def grid(tiles):
    return [[text for text, _, y in tiles if y == row] for row in sorted({t[2] for t in tiles})]


def test_the_page_draws_the_schedule(tmp_path):
    plan = kd.plan(wide(), kd.HybridParallel(pipeline=2, micro_batches=3), rows(12))
    plan.to_html(path := tmp_path / "plan.html")
    rows_drawn = path.read_text().split('<div class="stage">')[1:]
    turns = [re.findall(r'turn (\w)\w+" title="micro-batch (\d)', row) for row in rows_drawn]
    assert [" ".join(map("".join, row)) for row in turns] == ["f0 f1 b0 f2 b1 b2", "b0 b1 b2"]
    assert "wait for 25% of a step" in path.read_text()


def test_the_page_shows_tiles_memory_and_collectives_and_keeps_names_as_text(tmp_path):
    model = wide()
    model.layers[1].name = HOSTILE
    mesh = kd.Mesh(SQUARE.shape, [[0, 3], [1, 2]])
    rules = kd.LayoutMap(mesh, {"d0/kernel": (None, "model"), "d2/kernel": ("model", "batch")})
    plan = kd.plan(model, kd.AutoParallel(memory_limit="1MiB", layout_map=rules), rows(64))
    first, *others = plan.placements
    plan = dataclasses.replace(plan, placements=(dataclasses.replace(first, path=HOSTILE), *others))
    plan.to_html(tmp_path / "plan.html")
    seen = seen_in_chromium(tmp_path / "plan.html")

    assert seen["text"].count(HOSTILE) >= 2
    assert seen["foreign"] == 0
    assert grid(seen["mesh"]) == [["0", "3"], ["1", "2"]]
    assert grid(seen["sections"]['(None, "model")']) == [["0, 1", "3, 2"]]
    assert grid(seen["sections"]['("model", "batch")']) == [["0", "1"], ["3", "2"]]
    assert seen["used"] / seen["limit"] == pytest.approx(
        plan.estimate.memory_bytes / 2**20, abs=0.02
    )
    costliest = plan.estimate.collectives[0]
    assert seen["costliest"].split("\t")[:2] == [costliest.layer, costliest.op]


def test_plans_and_layouts_draw_themselves_in_notebooks():
    assert "d0/kernel" in kd.plan(wide(), kd.FullySharded())._repr_html_()
    drawn = kd.Layout(("model", None), SQUARE)._repr_html_()
    assert re.findall(r'class="tile".*?>(.*?)<', drawn) == ["0, 2", "1, 3"]
    assert "Too many" in kd.Layout(("batch",), kd.Mesh({"batch": 2**20}))._repr_html_()
