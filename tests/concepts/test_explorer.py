"""The explorer in headless Chromium."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from big_study import big_study

import vlm_lens as vl
from vlm_lens.concepts.report import assemble as report
from vlm_lens.concepts.report import gallery
from vlm_lens.testing.coco import write_coco

pytestmark = pytest.mark.filterwarnings("ignore:With only")
NAMES = (
    "</script><script>window.ran = 1</script>",
    "=1+1",
    "$x^$ 🦓",
    "sky",
    "<img src=x onerror='window.ran=1'>",
)
WORDS = ("<script>", "=", "$\\frac$", "🍕", "\\xe2", " <!--")
SITES = ["vision_projector.hook_out", "blocks.1.hook_visual"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("There is no chromium on the PATH.")
    with playwright.sync_playwright() as started:
        yield started.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and fails the test if it throws or asks for anything."""
    page, faults, file = browser.new_page(offline=True), [], tmp_path / "page.html"
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on(
        "request", lambda asked: asked.url.startswith(("data:", file.as_uri())) or faults.append(asked.url)
    )

    def visit(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        page.frames[-1].wait_for_selector("body[data-ready]")
        return page.frames[-1]

    yield visit
    page.close()
    assert not faults


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    read = vl.data.coco_panoptic(write_coco(tmp_path_factory.mktemp("coco"), fit=6, heldout=6))
    return replace(read, concepts=(*NAMES, "absent"))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(scope="module")
def study(tiny, data, out):
    options = {"transports": ["ridge", "identity"], "upsample": 2, "min_photos": 2, "draws": 50}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "token_text", lambda _, ids: [WORDS[id % 6] * (id >= 0) for id in ids])
        return vl.dissect(tiny("gemma3"), data, out, sites=SITES, progress=False, **options)


def column(page, number, table="detectors"):
    return page.locator(f"#{table} tbody td:nth-child({number})").all_text_contents()


def test_names_and_words_stay_text(study, visit, out):
    page, ridge = visit(study.to_html()), study.detectors.query("transport == 'ridge'")
    assert sorted(column(page, 1)) == sorted(ridge["concept"])
    assert set(column(page, 3)) == {word or "–" for word in ridge["token"]}  # noqa: RUF001
    for cell in page.locator("#heat tbody td:nth-child(2)").all():
        cell.click()
    assert page.evaluate("window.ran") is None and page.locator("img").count() == 0
    with (out / "detectors.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["concept"] for row in rows[:3]] == [NAMES[0], "'=1+1", NAMES[2]]
    assert [row["token"].removeprefix("'") for row in rows] == study.detectors["token"].tolist()
    assert {word for row in rows for word in json.loads(row["runners_up"])} == set(WORDS)


def test_plots_take_any_name(study, data, gemma):
    assert study.apply(gemma, data.heldout[0].image()).plot()._repr_png_()


def test_the_table_sorts_searches_and_filters(study, visit):
    page, ridge = visit(study.to_html()), study.detectors.query("transport == 'ridge'")
    scores = sorted(ridge["heldout_iou"].dropna())
    for expected in (scores[::-1], scores):
        assert column(page, 5)[-2:] == ["not measured"] * 2
        assert [float(text) for text in column(page, 5)[:-2]] == pytest.approx(expected, abs=6e-4)
        page.get_by_role("button", name="Held-out IoU").click()
    page.fill("#search", "SKY")
    page.select_option("#site", SITES[1])
    assert (column(page, 1), column(page, 2)) == (["sky"], ["L1"])
    page.fill("#search", "no such word")
    assert page.inner_text("#count") == "No detector matches."


def test_curves_heat_map_and_failures(study, visit):
    page = visit(study.to_html())
    names = page.locator("#depth g").evaluate_all("curves => curves.map(curve => curve.dataset.series)")
    controls = ["ridge, own name", "ridge, shuffled", "ridge, random vocabulary"]
    assert names == ["ridge", *controls, "identity", "supervised probe", "firing everywhere"]
    row = study.summary.query("transport == 'ridge' and control == 'none' and upsample == 1").iloc[1]
    expected = f"ridge at L1: {row.heldout_iou:.3f} ({row.heldout_low:.3f} to {row.heldout_high:.3f})"
    assert page.locator("#depth g").first.locator("title").all_text_contents()[1] == expected
    page.get_by_label("supervised probe").uncheck()
    assert page.locator("#depth g").count() == 6
    assert (page.locator("#heat td").count(), page.locator("#heat .unmeasured").count()) == (12, 2)
    failures = 0
    for name in ("ridge", "identity"):
        page.select_option("#transport", name)
        failed = study.detectors.query("transport == @name and fit_iou >= 0.04 and heldout_iou < 0.04")
        assert sorted(column(page, 1, "failed")) == sorted(failed["concept"])
        failures += len(failed)
    assert failures


@pytest.mark.parametrize("upsample", [1, 2])
def test_photos_show_where_a_detector_fires_and_what_is_labelled(study, data, gemma, visit, upsample):
    found = {}
    for photo in data.heldout:
        fired = study.apply(gemma, photo.image(), "sky", site=SITES[1], upsampled=upsample > 1).mask("sky")
        labelled = photo.mask() == 3
        found[photo.id] = (photo, fired, labelled, (fired & labelled).sum() / (fired | labelled).sum())
    ranked = sorted(found.values(), key=lambda one: -one[3])
    page = visit(study.to_html())
    page.select_option("#resolution", str(upsample))
    page.locator("#heat tr", has_text="sky").locator("td").nth(1).click()
    page.wait_for_selector("figure:last-child canvas[data-drawn]")
    expected = [
        f"{kind}: IoU {ranked[rank][3]:.2f} on {ranked[rank][0].id}"
        for kind, rank in (("Best", 0), ("Typical", 3), ("Worst", 5))
    ]
    assert page.locator("figcaption").all_text_contents() == expected

    photo, fired, labelled, _ = ranked[3]
    read = """canvas => {
        const { width, height } = canvas, zoom = width / %d, reds = [];
        const pixels = canvas.getContext("2d").getImageData(0, 0, width, height).data;
        for (let y = zoom >> 1; y < height; y += zoom)
            for (let x = zoom >> 1; x < width; x += zoom) reds.push(pixels[4 * (y * width + x)]);
        return reds;
    }"""
    red = np.reshape(page.locator("canvas[data-drawn]").nth(1).evaluate(read % fired.shape[1]), fired.shape)
    shade = np.where(fired, 1, 0.5) * np.where(labelled, 0.55, 1)
    wrong = (abs(red - np.asarray(photo.image())[..., 0] * shade) > 16) & (red != 255)  # but for the outline
    assert wrong.mean() < 0.06 and 0.1 < fired.mean() < 0.9


def test_it_works_inline_as_jupyter_shows_it(study, visit):
    frame = visit(f"<meta charset='utf-8'>{study._repr_html_()}")
    assert frame.parent_frame and frame.wait_for_selector("canvas[data-drawn]")


def test_3591_detectors(gemma, visit, monkeypatch):
    """Photos shrink to fit their budget, so a small one stands in here. benchmarks/explorer.py is full size."""
    budget = gallery.BUDGET
    monkeypatch.setattr(gallery, "BUDGET", 700_000)
    study = big_study(gemma, 200)
    html = study.to_html()
    photos = sum(len(photo["picture"]) + len(photo["mask"]) for photo in study._gallery["photos"])
    assert len(study.detectors) == 3591 and 350_000 < photos < 770_000
    assert len(html.encode()) - photos + 1.1 * budget < 25e6
    page = visit(html)
    assert page.locator("#heat td").count() == 3591 and page.inner_text("#count") == "1 to 25 of 3591"
    page.click("#next")
    page.locator("#detectors tbody tr").first.click()
    assert page.inner_text("#detail h3").startswith(column(page, 1)[0])
    assert page.wait_for_selector("canvas[data-drawn]")


@pytest.mark.filterwarnings("ignore:The unedited model gives")
def test_the_causal_test(study, data, out, gemma, visit, tmp_path):
    assert visit(study.to_html()).locator("#causal").count() == 0
    options = {
        "transports": "ridge",
        "min_photos": 2,
        "draws": 50,
        "controls": "none",
        "store": out / "store",
    }
    options |= {"causal": True, "causal_photos": 2, "causal_question": NAMES[0] + "{concept}"}
    tested = vl.dissect(gemma, data, tmp_path / "out", sites=SITES[1], progress=False, **options)
    page = visit(tested.to_html())
    assert page.evaluate("window.ran") is None and NAMES[0] in page.inner_text("main")
    shown = [float(text.split()[0]) for text in column(page, 5, "causal")]
    assert shown == pytest.approx(tested.causal["difference"].tolist(), abs=6e-4)
    assert column(page, 7, "causal") == list(map(str, tested.causal["silent"]))
    dots = page.locator("#causal-direction circle")
    assert dots.count() == 3 and all(10 <= float(dot.get_attribute("cy")) <= 280 for dot in dots.all())
    page.get_by_role("button", name="Causal: direction").click()
    expected = tested.detectors["causal_direction"].dropna().sort_values(ascending=False).tolist()
    values, counts = zip(*(text.split() for text in column(page, 12)[:-1]), strict=True)
    assert list(map(float, values)) == pytest.approx(expected, abs=6e-4) and set(counts) == {"(2)"}
    assert "2 photo(s): silent on" in page.inner_text("#detail")
