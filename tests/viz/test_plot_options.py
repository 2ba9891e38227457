"""What every plot takes (`ax`, `cmap`, `title`, `figsize`), and axes that groups and runs share."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import vlm_lens as vl
from vlm_lens.errors import InputError
from vlm_lens.viz.style import ROLE_COLOURS

STORED = Path(__file__).parents[1] / "stored"
KINDS = ["cka", "fourier", "gates", "lens", "mass", "norm", "pca", "sweep"]


@pytest.fixture(scope="module")
def results():
    return {**vl.load_results(STORED / "results-1"), "sweep": vl.load_results(STORED / "sweep-1.safetensors")}


def by_site(values, layers=None, dims=(), **coords):
    """A user's probe, with standard errors."""
    values = np.array(values, dtype=float)
    sites = [f"blocks.{i}.hook_resid_post" for i in layers or range(values.shape[len(coords)])]
    axes = (*coords, "site", *dims)
    data = xr.Dataset(
        {"value": (axes, values), "value_sem": (axes, values * 0 + 0.1)}, {"site": sites, **coords}
    )
    data = data.assign_coords({dim: np.arange(data.sizes[dim]) for dim in dims})
    return vl.Result("values", data, "value", meta={"groupby": next(iter(coords), None)})


def colours_of(ax):
    lines = [to_hex(line.get_color()) for line in ax.lines]
    mapped = [drawn.get_cmap().name for drawn in (*ax.images, *ax.collections)]
    return lines, mapped, [drawn.get_facecolor().tolist() for drawn in ax.collections[:1]]


@pytest.mark.parametrize("kind", KINDS)
def test_every_plot_goes_on_the_users_axes(results, kind):
    options = {"word": str(results["lens"]["chosen"].values[0])} if kind == "lens" else {}
    figure = Figure()
    left, middle, right = figure.subplots(1, 3)
    assert results[kind].plot(ax=left, title="$5 or $6", **options) is figure
    assert left.has_data() and not right.has_data() and not figure.get_suptitle()
    assert left.get_title() == r"\$5 or \$6"
    results[kind].plot(ax=middle, cmap="Greens", **options)
    assert colours_of(middle) != colours_of(left)
    own = results[kind].plot(figsize=(7, 3), title="Mine", **options)
    assert tuple(own.get_size_inches()) == (7, 3)
    assert "Mine" in (own.get_suptitle(), own.axes[0].get_title())


def test_wrong_options_name_the_way_out(results):
    ax = Figure().subplots()
    for options, words in [
        ({"ax": "left"}, "matplotlib axes"),
        ({"ax": ax, "figsize": (3, 3)}, "not both"),
        ({"figsize": 3}, "width and a height"),
        ({"cmap": "rainbows"}, "colour map"),
        ({"colour": "red"}, "It has ax, cmap"),
        ({"show": "curve"}, "'score', 'spectrum'"),
        ({"ax": ax, "together": False}, "list of 2 axes"),
        ({"ax": ax, "show": "spectrum"}, "together=False"),
    ]:
        with pytest.raises(InputError, match=words):
            results["fourier"].plot(**options)


def test_runs_with_other_sites_line_up_by_layer():
    ax = Figure().subplots()
    by_site([2, 10], [2, 10]).plot(ax=ax, label="shallow")
    by_site([0, 2, 3, 12], [0, 2, 3, 12]).plot(ax=ax, label="_deep")
    ticks = {tick.get_position()[0]: tick.get_text() for tick in ax.get_xticklabels()}
    assert list(ticks.values()) == ["L0", "L2", "L3", "L10", "L12"]
    for line, band in zip(ax.lines, ax.collections, strict=True):
        assert [ticks[x] for x in line.get_xdata()] == [f"L{y:.0f}" for y in line.get_ydata()]
        assert set(band.get_paths()[0].vertices[:, 0]) == set(line.get_xdata())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["shallow", "_deep"]
    assert ax.lines[0].get_color() != ax.lines[1].get_color() and not ax.get_title()
    ax.clear()
    by_site([1], [5]).plot(ax=ax)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["L5"]


def test_groups_share_axes_when_asked_or_when_many():
    few = by_site([[1, 2], [3, 4]], task=["ocr", "count"])
    assert [ax.get_title() for ax in few.plot().axes] == ["task = ocr", "task = count"]
    for figure in (few.plot(together=True), few.plot(ax=Figure().subplots())):
        (ax,) = figure.axes
        drawn = {line.get_label(): line.get_ydata().tolist() for line in ax.lines}
        assert drawn == {"task = ocr": [1, 2], "task = count": [3, 4]}
    values = np.arange(600.0).reshape(100, 2, 3)
    names = [f"t{i}" for i in range(100)]
    ax, _ = by_site(values[..., 0], task=names).plot().axes
    np.testing.assert_array_equal(ax.images[0].get_array(), values[..., 0])
    assert all(tick.get_text() == f"t{tick.get_position()[1]}" for tick in ax.get_yticklabels())
    ax, _ = by_site(values, dims=["head"], task=names).plot().axes
    np.testing.assert_array_equal(ax.images[42].get_array(), values[42].T)
    assert ax.texts[42].get_text() == "t42" and ax.images[42].get_clim() == (0, 599)


def test_names_are_not_joined_and_steps_show_their_tokens():
    data = by_site([[1, 2]], dims=["step"]).dataset.assign_coords(token_chosen=("step", [" A", " cat"]))
    ax, _ = vl.Result("values", data, "value").plot().axes
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["A", "cat"]
    named = data.isel(site=0).rename(step="map").assign_coords(map=["ours", "centre"])
    (ax,) = vl.Result("values", named, "value").plot().axes
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["ours", "centre"]
    assert ax.lines[0].get_linestyle() == "None"
    np.testing.assert_allclose(ax.collections[0].get_segments()[1], [[1, 1.9], [1, 2.1]])


def test_a_result_of_text_alone_shows_its_table():
    said = xr.Dataset({"value": ("sample", np.array(["<b>", "cat"], dtype=object))}, {"sample": ["a", "b"]})
    page = vl.Result("values", said, "value")._repr_html_()
    assert "<td>&lt;b&gt;</td>" in page and "<img" not in page


def test_signed_values_are_centred_on_zero(gemma, photos):
    signed = by_site([[-1, 0], [2, 4]], dims=["head"])
    image = signed.plot().axes[0].images[0]
    assert (image.get_cmap().name, image.get_clim()) == ("RdBu", (-4, 4))
    assert signed.plot(vmax=2).axes[0].images[0].get_clim() == (-2, 2)
    image = replace(signed, dataset=signed.dataset + 2).plot().axes[0].images[0]
    assert (image.get_cmap().name, image.get_clim()) == ("viridis", (1, 6))
    batch = gemma.prepare(photos[0])
    values = np.arange(len(batch.boxes("blocks.0.hook_visual")[0])) - 1.0
    boxes = vl.overlay(batch, "blocks.0.hook_visual", values, ax=Figure().subplots()).axes[0].collections[0]
    assert boxes.get_clim() == (-values.max(), values.max())
    opacity = boxes.to_rgba(values)[:, 3]
    assert opacity.argmin() == 1 and opacity[1] < 0.15 and opacity.max() < 0.8  # the photo shows through


def test_a_role_has_one_colour(results):
    lines = {line.get_label(): line.get_color() for line in results["mass"].plot().axes[0].lines}
    assert len(lines) > 2 and lines.items() <= ROLE_COLOURS.items()
    dots = results["pca"].plot().axes[0].collections
    assert [to_hex(one.get_facecolor()[0]) for one in dots] == [lines["image"], lines["text"]]


def test_characters_come_from_any_font_that_has_them(tmp_path, monkeypatch):
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.ttGlyphPen import TTGlyphPen
    from matplotlib import font_manager

    from vlm_lens.viz import fonts

    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in [(0, 900), (900, 900), (900, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    square = pen.glyph()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "cat"])
    font.setupCharacterMap({ord("猫"): "cat"})
    font.setupGlyf({".notdef": square, "cat": square})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "cat": (1000, 0)})
    font.setupHorizontalHeader(ascent=900, descent=-100)
    font.setupNameTable({"familyName": "A Sans", "styleName": "Regular"})
    font.setupOS2(usWeightClass=400)
    font.setupPost()
    font.save(tmp_path / "a.ttf")
    known = [entry for entry in font_manager.fontManager.ttflist if "matplotlib" in entry.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", known)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(tmp_path / "a.ttf")])
    for name in ("family_with", "_installed"):  # past what other tests have cached
        monkeypatch.setattr(fonts, name, getattr(fonts, name).__wrapped__)
    monkeypatch.setattr("vlm_lens.viz.style.family_with", fonts.family_with)
    for options in ({}, {"ax": Figure().subplots()}):
        figure = by_site([[1], [2]], task=["猫", "犬"]).plot(together=True, **options)
        with warnings.catch_warnings(action="error"):  # a missing glyph
            figure.savefig(tmp_path / "a.png")
        texts = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
        assert texts == ["task = 猫", r"task = \u72ac"]


def test_studies_and_comparisons_take_the_same_options(results):
    study = vl.load_study(STORED / "study-1")
    causal = vl.load_study(STORED / "causal-1")
    comparison = vl.paradigms.compare({"a": STORED / "results-1", "b": STORED / "results-1"})
    plots = [study.plot, causal.plot_causal, *(partial(comparison.plot, name) for name in ("pca", "gates"))]
    for plot in plots:
        left, right = Figure().subplots(1, 2)
        plot(ax=left, title="Mine")
        plot(ax=right, cmap="Greens")
        assert left.get_title() == "Mine" and left.lines[0].get_color() != right.lines[0].get_color()
