import json
import pathlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import vlm_lens as vl
from vlm_lens.concepts.search.on_server.features import Readout
from vlm_lens.data.photos import pixel_hash
from vlm_lens.errors import FileFormatError, TransportError
from vlm_lens.lens.on_server.affine import Affine

VISION = "vision_encoder.encoder_layers.1.hook_resid_post"
EARLY = "blocks.0.hook_visual"


@pytest.fixture(scope="module")
def transport(tiny, photos):
    return vl.fit_transport(tiny("gemma3"), photos, "blend_forward", prompt="Say $it.", progress=False)


def test_a_saved_transport_reads_back_whole(gemma, transport, photos, tmp_path):
    transport.save(tmp_path / "t.safetensors")
    loaded = vl.load_transport(tmp_path / "t.safetensors")
    loaded.check(gemma, loaded.sites)
    assert (loaded.method, loaded.scoring, loaded.sites) == ("blend_forward", "log_probs", transport.sites)
    assert loaded.meta == transport.meta
    assert loaded.meta["prompt"] == "Say $it."
    assert loaded.photos == sorted(map(pixel_hash, photos))
    for site in loaded.sites:
        x = torch.randn(4, gemma.sites[site].width)
        assert torch.equal(loaded[site](x), transport[site](x))


def test_other_models_and_missing_sites_are_refused(tiny, transport, photos):
    hf, processor = vl.testing.tiny("gemma3")
    for weight in hf.parameters():
        weight.data *= 1.1
    for other in (tiny("idefics3"), vl.wrap(hf, processor)):
        with pytest.raises(TransportError, match=r"another model.*fit"):
            other.probe(photos[:1], vl.probes.Lens(transport), progress=False)
    with pytest.raises(TransportError, match=r"no map for blocks\.0\.hook_mlp_out"):
        transport.check(tiny("gemma3"), ["blocks.0.hook_mlp_out"])


def test_low_rank_keeps_the_strongest_directions():
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(n, 4, generator=generator))[0] for n in (6, 9))
    values, x = torch.tensor([4.0, 3, 2, 1]), torch.randn(5, 9, generator=generator)
    rest = {"centre": torch.ones(9), "spread": torch.full((9,), 2.0), "bias": torch.ones(6)}
    affine = Affine(weight=left * values @ right.T, **rest)
    expected = (x - 1) / 2 @ right[:, :2] * values[:2] @ left[:, :2].T + 1
    torch.testing.assert_close(affine.low_rank(2)(x), expected)
    torch.testing.assert_close(affine.low_rank(3).low_rank(2)(x), expected)
    assert affine.low_rank(6) is affine


def test_small_files(gemma, transport, tmp_path):
    transport.save(full := tmp_path / "full")
    transport.save(small := tmp_path / "small", rank=4, half=True)
    loaded, x = vl.load_transport(small), torch.randn(64, gemma.cfg.d_model)
    assert small.stat().st_size < 0.8 * full.stat().st_size
    assert loaded.meta["rank"] == torch.linalg.matrix_rank(loaded[EARLY](x), rtol=1e-4) == 4
    exact = transport.low_rank(4)[EARLY](x)
    assert (loaded[EARLY](x) - exact).norm() < 2e-3 * exact.norm()
    huge = vl.Transport({EARLY: Affine(weight=1e6 * torch.eye(3))}, "jacobian", "logits", transport.meta)
    with pytest.raises(TransportError, match="float16"):
        huge.save(small, half=True)
    assert vl.load_transport(small).sites == loaded.sites


def test_transports_join_only_their_like(gemma, transport, photos):
    def fit(site, photos=photos):
        return vl.fit_transport(gemma, photos, "blend_forward", site, prompt="Say $it.", progress=False)

    joined = fit(VISION).join(fit(EARLY))
    x = torch.randn(3, gemma.cfg.d_model)
    assert joined.sites == [VISION, EARLY]
    torch.testing.assert_close(joined.select([EARLY])[EARLY](x), transport[EARLY](x))
    with pytest.raises(TransportError, match="differ in photos"):
        joined.join(fit(EARLY, photos[:2]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors, header: tensors.pop(f"{EARLY}/weight"),
        lambda tensors, header: tensors.pop(f"{EARLY}/centre"),
        lambda tensors, header: [tensors.pop(name) for name in list(tensors) if name.startswith(EARLY)],
        lambda tensors, header: tensors[f"{EARLY}/bias"].fill_(torch.nan),
        lambda tensors, header: tensors.update({f"{EARLY}/spread": torch.ones(3)}),
        lambda tensors, header: header["meta"].pop("model"),
        lambda tensors, header: header.update(scoring="vibes"),
    ],
)
def test_damaged_files_are_refused(transport, tmp_path, damage):
    transport.save(path := tmp_path / "t")
    with safe_open(path, "pt") as file:
        metadata, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
    damage(tensors, header := json.loads(metadata["header"]))
    save_file(tensors, tmp_path / "damaged", {**metadata, "header": json.dumps(header)})
    with pytest.raises(FileFormatError, match="damaged"):
        vl.load_transport(tmp_path / "damaged")


def test_a_published_lens_is_applied_as_its_authors_do(gemma, photos, tmp_path):
    d, path = gemma.cfg.d_model, tmp_path / "lens.pt"
    j = torch.randn(d, d).half()
    torch.save({"J": {0: j}, "n_prompts": 7, "source_layers": [0], "d_model": d}, path)
    lens = vl.load_jacobian_lens(path, gemma)
    result = gemma.probe(photos[:1], vl.probes.Lens(lens, EARLY, top=1), progress=False)["lens"]
    h = gemma.run_with_cache(gemma.prepare(photos[0]), EARLY)[1][EARLY][0]
    expected = gemma.head.unembed(h @ j.float().T).argmax(-1)
    assert result["token_id"].to_numpy().ravel().tolist() == expected.tolist()
    lens.save(tmp_path / "ours")
    assert vl.load_transport(tmp_path / "ours").meta["settings"]["n_prompts"] == 7
    with pytest.raises(FileFormatError, match="load_jacobian_lens"):
        vl.load_transport(path)


def test_bad_published_lenses_are_refused(gemma, tmp_path):
    d, path = gemma.cfg.d_model, tmp_path / "lens.pt"
    for error, match, saved in [
        (TransportError, "another model", {"J": {0: torch.eye(d + 1)}}),
        (TransportError, "another model", {"J": {99: torch.eye(d)}}),
        (FileFormatError, "isn't a Jacobian lens", {"weights": torch.eye(d)}),
        (FileFormatError, "NaN", {"J": {0: torch.eye(d) / 0}}),
        (FileFormatError, "more than tensors", {"J": {0: torch.eye(d)}, "object": pathlib.PurePath("a")}),
    ]:
        torch.save(saved, path)
        with pytest.raises(error, match=match):
            vl.load_jacobian_lens(path, gemma)


def test_search_scores_are_logits_or_log_probabilities(gemma):
    head, mapped = gemma.head, torch.randn(300, gemma.cfg.d_model)
    logits = head.unembed(mapped)
    for scoring, expected in (("logits", logits), ("log_probs", logits.log_softmax(-1))):
        readout = Readout(Affine(), scoring, head)
        scores = readout.features(mapped) @ readout.rows().T
        torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-4)
