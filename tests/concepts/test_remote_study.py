"""The concept study and transport fitting through nnsight, against their local twins."""

import pytest
import torch
from remote_cases import assert_same_detectors, every_row

import vlm_lens as vl
from vlm_lens.concepts.search.budget import Budget

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SITES = ["vision_encoder.encoder_layers.1.hook_resid_post", "blocks.1.hook_visual"]
OPTIONS = {"sites": SITES, "upsample": 2, "min_photos": 1, "draws": 20, "progress": False, "batch_size": 3}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return vl.data.coco_panoptic(vl.testing.write_coco(tmp_path_factory.mktemp("coco"), fit=6, heldout=3))


@pytest.fixture(scope="module")
def local(tiny, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("local")
    vl.dissect(tiny("gemma3"), data, out, transports=["blend", "ridge"], **OPTIONS)
    return out


def through_nnsight(model, **settings):
    return vl.wrap(model.hf_model, model.processor, remote=vl.Remote("local", **settings))


def test_the_exact_study_is_the_local_one_and_its_dry_run_foresees_it(gemma, data, local, tmp_path):
    model = through_nnsight(gemma)
    study = vl.dissect(model, data, tmp_path, transports=["blend", "ridge"], **OPTIONS)
    assert study.meta["search"] == "exact"
    assert_same_detectors(local, tmp_path)
    plan = vl.dry_run.dissect(model, data, sites=SITES, transports=["blend", "ridge"], upsample=2).total
    assert plan.jobs == model.runner.client.jobs - 1  # the first only greets the server
    assert 0.5 < plan.up / model.runner.client.bytes_up < 2
    assert 0.5 < plan.down / model.runner.client.bytes_down < 2


def test_a_pool_of_every_item_comes_close_to_the_exact_search(gemma, data, local, tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "is_exact", lambda *_: False)
    monkeypatch.setattr("vlm_lens.concepts.search.remote.POOL_SIZE", 1000)
    monkeypatch.setattr("vlm_lens.concepts.search.remote.BINS", 512)
    exact = vl.load_study(local)
    options = {
        **OPTIONS,
        "sites": SITES[1:],
        "transports": {n: exact.transport(n) for n in ("blend", "ridge")},
    }
    study = vl.dissect(through_nnsight(gemma, job_seconds=0), data, tmp_path, **options)
    assert study.meta["search"] == "pool"
    keys = ["concept", "site", "transport", "control", "upsample"]
    both = every_row(study).merge(every_row(exact), on=keys, suffixes=("", "_exact"), validate="1:1")
    assert len(both) == len(every_row(study)) and both["control"].nunique() >= 5
    assert both["fit_iou"].isna().equals(both["fit_iou_exact"].isna())
    loss = (both["fit_iou_exact"] - both["fit_iou"]).dropna()
    assert (loss[both["upsample"] == 1] > -1e-9).all()
    assert loss.abs().groupby([both["control"], both["upsample"]]).mean().max() < 0.01
    assert (both["heldout_iou"] - both["heldout_iou_exact"]).abs().median() < 1e-9


def test_sites_are_fitted_in_groups_that_join_to_the_whole(gemma, photos):
    model = through_nnsight(gemma, server_bytes=1)
    expected, actual = (
        vl.fit_transport(m, photos[:2], "ridge", SITES, progress=False) for m in (gemma, model)
    )
    assert model.runner.client.jobs == 2 and actual.sites == SITES
    for site in SITES:
        torch.testing.assert_close(actual[site].parts, expected[site].parts, rtol=1e-4, atol=1e-4)
