"""Standard errors count a photo once, however many samples show it and wherever they stand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr

import vlm_lens as vl
from vlm_lens.engine.plain import flatten, size_of, unflatten
from vlm_lens.model.feeding import Options
from vlm_lens.model.run import reduce
from vlm_lens.results.build import measured
from vlm_lens.stats import repeats
from vlm_lens.viz.averages import average
from vlm_lens.viz.groups import groups

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SITE = "blocks.0.hook_resid_post"
SHOWN = [0, 1, 0, 2, 3, 1, 0, 4, 0, 2]  # each sample's photo
PHOTOS = [vl.testing.photo(32, 32, seed) for seed in range(5)]


def sandwich(values, clusters):
    """The cluster-robust error of a regression on a constant, from its matrices, entry by entry."""

    def one(y):
        y, same = y[~np.isnan(y)], np.equal.outer(*[np.array(clusters)[~np.isnan(y)]] * 2)
        count = len(np.unique(same, axis=0))
        if count < 2:
            return np.nan
        x = np.ones((len(y), 1))
        residuals = y - x @ np.linalg.lstsq(x, y)[0]
        bread = np.linalg.inv(x.T @ x)
        meat = x.T @ (np.outer(residuals, residuals) * same) @ x
        return math.sqrt(max((bread @ meat @ bread).item(), 0) * count / (count - 1))

    return np.apply_along_axis(one, 0, np.asarray(values, dtype=float))


def questions():
    """Each has its own name and its own copy of the pixels, which some hold as an array."""
    return [
        vl.Sample(
            np.array(PHOTOS[photo]) if number % 2 else PHOTOS[photo].copy(),
            f"Is there a {'very ' * number}big one?",
            id=f"q{number}",
            metadata={"task": "ab"[number % 3 == 0]},
        )
        for number, photo in enumerate(SHOWN)
    ]


def norm(reduce="mean"):
    return vl.probe(SITE, reduce=reduce)(lambda x, ctx: x.norm(dim=-1).mean())


def given(reduce="mean"):
    """Returns each sample's labels, so that a test can choose the values."""
    return vl.probe(SITE, reduce=reduce)(lambda x, ctx: ctx.labels)


def state_of(model, samples, probe):
    run = reduce(model, samples, {"probe": probe.reducer(model)}, Options(progress=False, batch_size=8))
    return run.states["probe"][None]


@pytest.mark.parametrize("given_as", [list, iter])
def test_every_mean_has_the_cluster_robust_error(tiny, given_as):
    kinds = {
        "norm": norm,
        "cka": lambda reduce: vl.probes.CKA(tokens="text", reduce=reduce),
        "fourier": lambda reduce: vl.probes.Fourier("vision_encoder.*.hook_resid_post", reduce=reduce),
        "mass": lambda reduce: vl.probes.AttentionMass(reduce=reduce),
        "gates": lambda reduce: vl.probes.Gates(reduce=reduce),
    }
    probes = {f"{name} {how}": make(how) for name, make in kinds.items() for how in ("mean", "none")}
    results = tiny("mllama").probe(
        given_as(questions()), probes, generate={"max_new_tokens": 2}, batch_size=4
    )
    for name in kinds:
        mean, each = results[f"{name} mean"], results[f"{name} none"]
        for field in each.dataset:
            values = each[field].transpose("sample", ...)
            np.testing.assert_allclose(mean[field], values.mean("sample"), atol=1e-5)
            np.testing.assert_allclose(mean[f"{field}_sem"], sandwich(values, SHOWN), atol=1e-6)


@pytest.mark.parametrize("given_as", [list, iter])
def test_groups_count_their_own_photos(gemma, given_as):
    results = gemma.probe(given_as(questions()), {"mean": norm(), "each": norm("none")}, groupby="task")
    for task in "ab":
        each = results["each"].sel(task=task)
        expected = sandwich(each.data, [SHOWN[int(name[1:])] for name in each["sample"].values])
        np.testing.assert_allclose(results["mean"].sem.sel(task=task), expected)


def test_asking_again_adds_no_precision(gemma):
    once = gemma.probe(PHOTOS, {"mean": norm(), "each": norm("none")})
    thrice = gemma.probe(PHOTOS * 3, {"mean": norm()})["mean"]
    np.testing.assert_allclose(once["mean"].sem, once["each"].data.std("sample", ddof=1) / 5**0.5)
    np.testing.assert_allclose(thrice.sem, once["mean"].sem)
    assert thrice.count.item() == 15
    assert gemma.probe(PHOTOS[:1] * 3, {"mean": norm()})["mean"].sem.isnull().all()


def test_texts_count_singly_and_photos_in_any_order_together(gemma):
    shown = [None, None, PHOTOS[:2], PHOTOS[1::-1], PHOTOS[2], None]
    values = [1.0, 2.0, 9.0, 8.0, 4.0, 0.0]
    samples = [vl.Sample(one, "Why?", labels=value) for one, value in zip(shown, values, strict=True)]
    found = gemma.probe(samples, {"mean": given()})["mean"].sem.item()
    assert found == pytest.approx(sandwich(values, [0, 1, 2, 2, 3, 4]))


@pytest.fixture(scope="module")
def gappy():
    """Values with a large offset, of which some entries are missing, one in all photos but the first."""
    values = torch.randn(len(SHOWN), 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1e7
    values[[2, 3, 9], 1] = torch.nan
    values[torch.tensor(SHOWN) > 0, 2] = torch.nan
    return values, [replace(sample, labels=row) for sample, row in zip(questions(), values, strict=True)]


def error_of(state):
    return measured(state, {"value": ("site", "entry")}, {})["value_sem"][0]


def test_merged_parts_give_what_one_pass_would(gemma, gappy):
    values, samples = gappy
    reducer, tensors = given().reducer(gemma), []
    parts = [state_of(gemma, iter(part), given()) for part in (samples[:3], samples[3:7], samples[7:])]
    a, b, c = unflatten(flatten(parts, tensors), tensors)
    for state in (reducer.merge(reducer.merge(a, b), c), reducer.merge(c, reducer.merge(b, a))):
        np.testing.assert_allclose(error_of(state), sandwich(values, SHOWN), rtol=1e-6)
    kept = xr.DataArray(values, {"photo": ("sample", [f"p{n}" for n in SHOWN])}, ("sample", "entry"))
    np.testing.assert_allclose(average(kept).error, sandwich(values, SHOWN), rtol=1e-6)


def test_a_stream_holds_few_photos_and_never_gives_a_wrong_error(gemma, gappy, monkeypatch):
    values, samples = gappy
    monkeypatch.setattr(repeats, "MOST_WAITING_BYTES", 1)
    together = state_of(gemma, (samples[at] for at in np.argsort(SHOWN)), given())
    assert len(together[repeats.REPEATS]["waiting"]) == 1
    np.testing.assert_allclose(error_of(together), sandwich(values, SHOWN), rtol=1e-6)
    first, second = (state_of(gemma, iter(part), given()) for part in (samples[:2], samples[2:5]))
    for apart in (state_of(gemma, iter(samples), given()), given().reducer(gemma).merge(first, second)):
        with pytest.warns(UserWarning, match="sort them by photo"):
            assert error_of(apart).isnull().all()


def test_a_photo_is_counted_once_across_remote_jobs(gemma):
    remote = vl.wrap(*vl.testing.tiny("gemma3"), remote=vl.Remote("local", job_seconds=1e-9))
    found = remote.probe(questions(), {"mean": norm()}, batch_size=1, limit=4)["mean"]
    each = gemma.probe(questions()[:4], {"each": norm("none")})["each"].data
    assert remote.runner.client.jobs >= 4
    np.testing.assert_allclose(found.sem, sandwich(each, SHOWN[:4]), rtol=1e-4)


@pytest.mark.parametrize("times", [1, 2])
def test_the_state_of_a_list_does_not_grow_with_its_photos(gemma, times):
    few, many = (size_of(state_of(gemma, photos * times, norm())) for photos in (PHOTOS[:2], PHOTOS))
    assert few == many


def test_kept_samples_name_their_photos(gemma, tmp_path):
    samples = [*questions(), vl.Sample(None, "Why?"), vl.Sample(None, "How?")]
    gemma.probe(samples, {"each": norm("none")}).save(tmp_path)
    result = vl.load_results(tmp_path)["each"]
    table = result.to_pandas()
    assert table["photo"].factorize()[0].tolist() == [*SHOWN, 5, 5] and table["photo"].iloc[-1] == ""
    expected = sandwich(result.data, [*SHOWN, 5, 6])
    np.testing.assert_allclose(result.sem, expected)
    np.testing.assert_allclose(groups(result)[0][1]["value_sem"], expected)


def test_a_sweeps_band_counts_photos(gemma):
    result = gemma.sweep(questions(), vl.edit(SITE)(lambda x, ctx: x / 2), answer="Yes")
    (ax,) = result.plot().axes
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.ptp(band) / 2, sandwich(result.data, SHOWN), rtol=1e-4)
    assert "10 samples ± s.e. of 5 photos" in ax.get_ylabel()
