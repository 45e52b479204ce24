import html
import json
import os
import re
import shutil
import subprocess

import pytest

from htpforge.release.drawings import BOX_HEIGHT, draw_stages, plot_layers
from support import require

# The report allows no script, so a page around it does the looking.
INSPECTOR = """<!DOCTYPE html><iframe src="report.html" width="%d" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    rows: all("#binaries tr").slice(1).map((row) => [...row.cells].map((cell) => cell.innerText)),
    deadLinks: all("a").filter((link) => !page.querySelector(link.hash)).length,
    pictures: all("img").map((image) => image.naturalWidth),
    stages: all("#stages .name").map((text) => text.textContent),
    spilling: all("#stages text").filter((text) =>
      text.getBBox().width > text.parentNode.firstElementChild.getBBox().width).length,
    plots: all(".plot polyline").map((line) => line.getBBox().width),
    sideways: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    markup: all("b, i, script").length,
    text: page.body.innerText,
  });
};
</script>"""
QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_a_browser_shows_the_whole_report_from_the_one_file(bundle, tmp_path, width):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(browser, "install chromium")
    shutil.copy(bundle.with_name("report.html"), tmp_path)
    (tmp_path / "inspector.html").write_text(INSPECTOR % width)
    flags = [
        "--headless",
        *QUIET.split(),
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path}/profile",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium does not start as root without it.
    command = [browser, *flags, "--dump-dom", (tmp_path / "inspector.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout
    seen = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", page, re.DOTALL)[1]))

    [output] = json.loads(bundle.with_name("manifest.json").read_bytes())["binaries"][0]["graphs"][0][
        "accuracy"
    ]["outputs"]
    assert len(seen["rows"]) == 4
    assert {"verify/SM8650 8", "SM8650 (v75)", "1x3x8x8", f"{output['sqnr_db']:.1f} dB"} <= set(
        seen["rows"][0]
    )
    assert seen["stages"] == ["simplify", "samples", "calibrate", "codegen", "compile", "verify", "bundle"]
    assert min(seen["pictures"]) > 0
    assert min(seen["plots"]) > 100
    assert [seen[key] for key in ("deadLinks", "spilling", "sideways", "fetched", "markup")] == [
        0,
        0,
        False,
        0,
        0,
    ]
    assert "<b>first</b>" in seen["text"]
    assert "<i>" in seen["text"]


def test_the_report_refers_to_nothing_outside_itself(bundle):
    targets = re.findall(r'(?:src|href)="(.{5})', bundle.with_name("report.html").read_text(encoding="utf-8"))
    assert set(targets) == {"data:", "#grap"}


def test_stages_of_two_models_are_drawn_apart_and_left_of_what_needs_them():
    needs = {"a": [], "b": [], "a2": ["a"], "a3": ["a", "a2"], "b2": ["b"]}
    drawn = draw_stages(
        [{"name": n, "stage": n, "uses": "run", "needs": before} for n, before in needs.items()]
    )
    boxes = {box.stage: box for box in drawn["boxes"]}
    assert all(boxes[need].x + boxes[need].width < boxes[name].x for name in needs for need in needs[name])
    assert boxes["b2"].y == boxes["b"].y > boxes["a"].y + BOX_HEIGHT
    assert len(drawn["edges"]) == 5  # The arrow from a to a3 goes without saying.


@pytest.mark.parametrize("figures", [[200.0], [40.0], [-200.0, 35.5, 200.0]])
def test_every_layer_is_plotted_inside_the_frame(figures):
    plot = plot_layers([{"cumulative_db": db, "weights_db": db, "activations_db": 200.0} for db in figures])
    heights = [mark["y"] for mark in plot["marks"]]
    assert heights == sorted(heights, reverse=True)
    assert all(0 < y < plot["height"] for y in heights)
