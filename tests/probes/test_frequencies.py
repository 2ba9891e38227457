"""The Fourier probe and the filters share a scale, and probes give no number that their input can't carry."""

import math

import numpy as np
import pytest
import torch

import vlm_lens as vl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SITE = "vision_encoder.encoder_layers.0.hook_resid_post"  # 8 by 8 in the tiny Gemma


@pytest.mark.parametrize("periods", [1, 2, 3])
def test_the_filters_remove_a_grating_at_the_cutoff_where_the_probe_finds_it(gemma, photos, periods):
    @vl.edit(SITE)
    def grating(x, ctx):
        phase = 2 * math.pi * periods * (ctx.patches.row + ctx.patches.column) / len(ctx.grid)
        return (1 + phase.cos() / 2)[:, None].expand_as(x)

    def probed(*filters):
        return gemma.probe(photos[0], vl.probes.Fourier(SITE), edits=[grating, *filters])["fourier"]

    def is_left(make, cutoff):
        level = probed(make(gemma, cutoff, sites=SITE))["curve"].squeeze()[periods]
        assert level == pytest.approx(math.log(1 / 4), abs=1e-4) or level < -10
        return bool(level > -10)

    found = probed()
    peak = found["curve"].squeeze()[1:].idxmax()
    cutoff = found["cutoff"].sel(frequency=peak).item()
    assert peak == 2 * periods / 8
    assert is_left(vl.edits.low_pass, cutoff) and not is_left(vl.edits.low_pass, cutoff - 1e-4)
    assert not is_left(vl.edits.high_pass, cutoff) and is_left(vl.edits.high_pass, cutoff - 1e-4)
    assert found.plot().axes[1].lines[0].get_xdata()[periods] == cutoff


def test_a_grid_too_small_has_no_score(tiny, photos):
    assert vl.stats.relative_log_amplitude(torch.rand(2, 9, 3)).isnan()
    sizes = [(8, 200), (64, 64)]
    probes = {"each": vl.probes.Fourier(reduce="none"), "mean": vl.probes.Fourier()}
    results = tiny("qwen2_5_vl").probe([vl.testing.photo(*size) for size in sizes], probes)
    narrow, wide = results["each"].data
    assert narrow.isnull().all() and wide.notnull().all()
    np.testing.assert_allclose(results["mean"].data, wide)


@pytest.mark.parametrize("reduce", ["mean", "none"])
def test_groups_of_different_grids_share_one_scale(tiny, reduce):
    samples = [vl.Sample(vl.testing.photo(side, side), metadata={"size": side}) for side in (32, 48)]
    result = tiny("qwen2_5_vl").probe(samples, vl.probes.Fourier(reduce=reduce), groupby="size")["fourier"]
    assert len(result["side"]) == 2 and result["cutoff"].dims == ("frequency",)
    np.testing.assert_allclose(result["cutoff"], result["frequency"] / 2**0.5)
    titles = {ax.get_title() for ax in result.plot().axes}
    assert f"size = 32\ngrids of side {result['side'][0].item()}" in titles


def test_two_tokens_have_no_cka():
    assert vl.stats.cka(torch.eye(2), torch.tensor([[1.0, 5], [2, 3]])).isnan()


def test_a_small_gate_is_measured_in_half_precision(photos):
    hf_model, processor = vl.testing.tiny("mllama")
    gates = [weight for name, weight in hf_model.named_parameters() if name.endswith("cross_attn_attn_gate")]
    for gate in gates:
        gate.data.fill_(1e-3)
    model = vl.wrap(hf_model.bfloat16(), processor)
    result = model.probe(photos[0], vl.probes.Gates("blocks.*attn_out"), "What is here? " * 8)["gates"]
    assert (result["relative_norm"] < torch.finfo(torch.bfloat16).eps / 4).all()
    np.testing.assert_allclose(result.data, 1e-3, rtol=0.05)
