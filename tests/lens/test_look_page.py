"""The look page in headless Chromium."""

import re
import shutil

import numpy as np
import pytest

import vlm_lens as vl
from vlm_lens.viz.look import LookPage

pytestmark = pytest.mark.filterwarnings("ignore:lens. ")
STRONGEST = 0.68
FAINTEST = 0.08
AWKWARD = ["</script><script>document.title='ran'</script>", "<!--", "<img src=x>", "$&", "=1", "🙂", r"\xe2"]


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api", reason="playwright isn't installed")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML with the network off, and fails the test on any error or request for anything else."""
    context, trouble = browser.new_context(offline=True), []

    def show(html):
        (path := tmp_path / "look.html").write_text(html, encoding="utf-8")
        tab = context.new_page()
        tab.on("pageerror", trouble.append)
        tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        tab.on("request", lambda r: r.url.startswith(("data:", path.as_uri())) or trouble.append(r.url))
        tab.goto(path.as_uri())
        return tab

    yield show
    context.close()
    assert not trouble


def tip(tab, patch):
    tab.locator(".patch").nth(patch).hover()
    cells = tab.locator("#tip td").all_text_contents()
    numbers = [float(text[:-1]) / 100 if text.endswith("%") else float(text) for text in cells[1::2]]
    return [word[1:-1] for word in cells[::2]], numbers


def opacity(tab):
    """Of each patch's colour, which grows with its value; 0 where it has none."""
    colours = tab.locator(".patch").evaluate_all("all => all.map(cell => cell.style.background)")
    return np.array([float(colour[:-1].rpartition(",")[2]) if colour else 0 for colour in colours])


def test_slider_hover_and_heat_map(gemma, photos, show):
    page = vl.look(gemma, photos[0], words=["q"], top=3)
    tab, data = show(page.html), page.result.dataset.isel(sample=0)
    for site in (0, data.sizes["site"] - 1):
        tab.locator("#site").fill(str(site))
        assert tab.inner_text("#site-name") == data["site"][site]
        words, numbers = tip(tab, 5)
        heat = data["chosen_probability"].to_numpy()[site, :, 0]
        assert words == [*data["word"].to_numpy()[site, 5], "q"]
        np.testing.assert_allclose(numbers, [*data["probability"].to_numpy()[site, 5], heat[5]], rtol=0.05)
        assert (opacity(tab)[heat.argmax()], opacity(tab)[heat.argmin()]) == (STRONGEST, FAINTEST)

    tab.locator(".patch").nth(2).click()
    words, numbers = tip(tab, 2)
    assert tab.input_value("#word") == words[0] == words[-1]
    assert numbers[-1] == pytest.approx(numbers[0], rel=0.01)
    tab.fill("#word", "no such word")
    assert "--word" in tab.inner_text("#message")
    assert tab.is_hidden("#scale")
    assert tab.locator(".labels span").count() == data.sizes["patch"]
    tab.uncheck("#show-words")
    assert tab.locator(".labels span").count() == 0


@pytest.fixture(scope="module")
def skies(tiny, photos):
    """A page on which " sky" is written on the first two patches, and "sky" is a rare token that comes earlier."""
    result = vl.look(tiny("gemma3"), photos[0], sites="blocks.[01].hook_visual").result
    data = result.dataset
    data["appearing_word"].data[0, :2] = ["sky", " sky"]
    data["word"].data[0, :, :2, 0] = " sky"
    data["appearing_probability"].data[0, :, :, :2] = 1e-4
    data["appearing_probability"].data[0, :, 0, :2] = [0.009, 0.42]
    data["appearing_probability"].data[0, 1, 0, 1] = 0.01
    return LookPage(result).html


def test_typing_maps_the_token_that_is_shown(skies, show):
    tab = show(skies)
    tab.fill("#word", "sky")
    assert (tab.inner_text("#mapped"), tab.inner_text("#high")) == ("the token “␣sky”", "42.0%")
    tab.locator("#alike button", has_text=re.compile("^sky$")).click()
    assert (tab.inner_text("#mapped"), tab.inner_text("#high")) == ("the token “sky”", "0.900%")


def test_only_the_same_patch_turns_its_map_off(skies, show):
    tab = show(skies)
    for patch, is_mapped in [(0, True), (1, True), (1, False)]:
        tab.locator(".patch").nth(patch).click()
        assert opacity(tab).any() == is_mapped


def test_one_scale_for_all_sites(skies, show):
    tab = show(skies)
    tab.fill("#word", "sky")
    tab.locator("#site").fill("1")
    assert (tab.inner_text("#high"), opacity(tab)[0]) == ("1.00%", STRONGEST)
    tab.check("#one-scale")
    assert tab.inner_text("#high") == "42.0%" and FAINTEST < opacity(tab)[0] < STRONGEST


def test_words_stay_text(gemma, photos, show):
    result = vl.look(gemma, photos[0], top=len(AWKWARD), words=AWKWARD[0], prompt=AWKWARD[0]).result
    result.dataset["word"].data[:] = AWKWARD
    tab = show(LookPage(result).html)
    assert tip(tab, 0)[0] == [*AWKWARD, AWKWARD[0]]
    assert tab.title() != "ran"
    assert tab.locator("img").count() == 1


def test_tiles_thumbnails_and_several_photos(tiny, photos, show):
    page = vl.look(tiny("idefics3"), photos[:2])
    tab, data = show(page.html), page.result.dataset.isel(sample=0)
    captions = tab.locator("figcaption").all_inner_texts()
    assert ["thumbnail" in caption for caption in captions] == [False, True, False, True]
    assert tab.locator(".patch").count() == data.sizes["patch"]
    photo, cell = tab.locator("img").first.bounding_box(), tab.locator(".patch").nth(5).bounding_box()
    zoom = photos[0].width / photo["width"]
    assert (cell["x"] - photo["x"]) * zoom == pytest.approx(float(data["x0"][5]), abs=0.3)
    assert (cell["y"] + cell["height"] - photo["y"]) * zoom == pytest.approx(float(data["y1"][5]), abs=0.3)


def test_cropped_edges_are_hatched_inside_a_notebook(tiny, show):
    tab = show(vl.look(tiny("llava"), vl.testing.photo(120, 40))._repr_html_())
    frame = tab.frame_locator("iframe")
    assert "never seen" in frame.locator("figcaption").inner_text()
    assert frame.locator(".unseen").count() == 2
