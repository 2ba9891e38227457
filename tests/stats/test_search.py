"""The exact search, the frozen counts and the pool search, against brute force."""

import math
from fractions import Fraction
from functools import partial, reduce

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from vlm_lens.errors import InputError, NonFiniteError
from vlm_lens.stats.search import best_detectors, search
from vlm_lens.stats.search.bounds import Binner
from vlm_lens.stats.search.fused import FusedLoops
from vlm_lens.stats.search.labels import Labels
from vlm_lens.stats.search.loops import TorchLoops
from vlm_lens.stats.search_counts import add_counts, count_scores, detector_counts
from vlm_lens.stats.search_pool import (
    choose_pool,
    merge_moments,
    pool_detectors,
    pool_histograms,
    pool_moments,
)

both_paths = pytest.mark.parametrize("find", [best_detectors, search], ids=["fused", "torch"])
assert_same = partial(assert_close, rtol=0, atol=0, equal_nan=True)


def brute_force(features, unembedding, labelled, area, missed=None, top=1):
    """Try every threshold of every item, with IoUs as exact fractions."""
    scores = features.double().numpy() @ unembedding.double().numpy().T
    labelled, area = labelled.numpy(), area.numpy()
    total = labelled.sum(0) + (0 if missed is None else missed.numpy())
    table = [[] for _ in total]
    for token, column in enumerate(scores.T):
        values = np.unique(column)[::-1]
        thresholds = np.append((values[:-1] + values[1:]) / 2, -np.inf)
        fires = column >= thresholds[:, None]
        hit = fires @ labelled
        union = (fires @ area)[:, None] + total - hit
        for concept in np.flatnonzero(labelled.sum(0)):
            at = (hit[:, concept] / union[:, concept]).argmax()
            iou = Fraction(int(hit[at, concept]), int(union[at, concept]))
            table[concept].append((-iou, token, thresholds[at]))
    table = np.array([(sorted(row) + [(math.nan, -1, math.nan)] * top)[:top] for row in table], dtype=float)
    table = torch.from_numpy(table)
    return table[..., 1].long(), table[..., 2], -table[..., 0]


def assert_brute_force(found, *problem, **options):
    token, threshold, iou = brute_force(*problem, **options)
    assert_same(found.top_iou, iou)
    assert_same(found.top_token, token)
    assert_close(found.top_threshold, threshold, rtol=1e-12, atol=0, equal_nan=True)


def make(seed, patches=200, vocab=60, d=8, concepts=5, levels=None):
    """A random problem whose last concept is absent. `levels` gives whole numbers, and so ties."""
    torch.manual_seed(seed)
    if levels is None:
        features, unembedding = torch.randn(patches, d), torch.randn(vocab, d)
    else:
        features, unembedding = (torch.randint(-levels, levels + 1, (n, d)).float() for n in (patches, vocab))
    chance = torch.sigmoid(features @ torch.randn(d, concepts) - 2 * torch.arange(concepts))
    labelled = torch.randint(1, 4, (patches, concepts)) * (torch.rand(patches, concepts) < chance)
    labelled[:, -1] = 0
    return features, unembedding, labelled, labelled.sum(1) + torch.randint(0, 3, (patches,))


def least_memory(problem):
    with pytest.raises(InputError, match="Raise `memory`") as refusal:
        best_detectors(*problem, memory=1)
    return int(str(refusal.value).split("at least ")[1].split()[0].replace(",", ""))


@both_paths
def test_known_answer(find):
    features = torch.tensor([[4.0, 0], [3, 1], [1, 5], [0, 2]])
    labelled = torch.tensor([[10, 0, 0, 9], [6, 0, 0, 9], [0, 10, 0, 9], [0, 0, 0, 9]])
    found = find(features, torch.eye(2), labelled, torch.full((4,), 10))
    assert found.token.tolist() == [0, 1, -1, 0]
    assert_same(found.threshold, torch.tensor([2, 3.5, math.nan, -math.inf], dtype=torch.float64))
    assert_same(found.iou, torch.tensor([0.8, 1, math.nan, 0.9], dtype=torch.float64))


@both_paths
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10**6),
    patches=st.integers(1, 60),
    vocab=st.integers(1, 40),
    d=st.integers(1, 6),
    levels=st.sampled_from([None, 0, 1, 3]),
    top=st.integers(1, 4),
    tight=st.booleans(),
    sparse=st.booleans(),
)
def test_equals_brute_force(find, seed, patches, vocab, d, levels, top, tight, sparse):
    problem = features, unembedding, labelled, area = make(seed, patches, vocab, d, levels=levels)
    missed = torch.randint(0, 9, (5,)) * (seed % 2)
    memory = least_memory(problem) if tight else None
    given_labels = labelled.to_sparse() if sparse else labelled
    found = find(features, unembedding, given_labels, area, top=top, missed=missed, memory=memory)
    assert_brute_force(found, *problem, missed=missed, top=top)


@both_paths
@pytest.mark.parametrize("levels", [None, 1])
def test_many_chunks_equal_brute_force(find, levels):
    problem = make(1, patches=120, vocab=500, d=6, levels=levels)
    done = []
    found = find(*problem, top=3, memory=least_memory(problem), progress=done.append)
    assert_brute_force(found, *problem, top=3)
    assert len(done) > 10 and sum(done) == 500


@both_paths
@pytest.mark.parametrize("form", ["bfloat16", "float64", "huge", "minute", "outlier", "offset", "autocast"])
def test_awkward_numbers(find, form):
    features, unembedding, labelled, area = make(2)
    if form in ("bfloat16", "float64"):
        features, unembedding = features.to(getattr(torch, form)), unembedding.to(getattr(torch, form))
    features = features * {"huge": 1e30, "minute": 1e-30}.get(form, 1)
    if form == "outlier":
        features[7] *= 1e6
    if form == "offset":  # far beyond what float32 resolves, so the bins are all rounding
        features, unembedding = features.double() + 1e8, unembedding.double()
    with torch.autocast("cpu", torch.bfloat16, enabled=form == "autocast"):
        found = find(features.clone().requires_grad_(), unembedding, labelled, area)
    assert_brute_force(found, features, unembedding, labelled, area)


@both_paths
def test_constant_scores_fire_everywhere_with_the_lowest_token(find):
    features, unembedding, labelled, area = make(3, patches=131, d=67)
    labelled, area = labelled * 0.1, area * 0.1
    found = find(features[:1].expand(131, -1), unembedding, labelled, area)
    assert found.token.tolist() == [0, 0, 0, 0, -1]
    assert (found.threshold[:4] == -math.inf).all()
    assert_close(found.iou[:4].float(), labelled.sum(0)[:4] / area.sum())


@both_paths
def test_near_ties_reproduce_under_any_product(find):
    """Twins differ in their last bits and in their labels, so parting them would pay."""
    features, unembedding, labelled, area = make(4, patches=20, vocab=50, d=300)
    features = torch.cat([features, features * (1 + 1e-7 * torch.randn(20, 300))])
    labelled, area = torch.cat([labelled, 0 * labelled]), torch.cat([area, area])
    found = find(features, unembedding, labelled, area)
    assert (brute_force(features, unembedding, labelled, area)[2][:, 0] > found.iou).any()
    for concept in range(4):
        row = unembedding[found.token[concept]]
        whole = (features @ unembedding.T)[:, found.token[concept]]
        for scores in (features @ row, whole, (features * row).flip(1).sum(1)):
            fires = scores >= found.threshold[concept]
            hit = int(labelled[fires, concept].sum())
            assert hit / int(area[fires].sum() + labelled[:, concept].sum() - hit) == found.iou[concept]


def test_crowded_scores_still_have_thresholds():
    """At this density float32's margin would join all the scores into one tie."""
    patches = 200_000
    features = (1 + torch.arange(patches) * 2.0**-23)[:, None]
    labelled = (torch.arange(patches) >= 150_000)[:, None]
    assert best_detectors(features, torch.ones(1, 1), labelled, torch.ones(patches)).iou.item() == 1


def test_bounds_hold_agree_and_prune():
    features, unembedding, labelled, area = make(5, patches=600, vocab=40)
    labels = Labels(labelled, area, None, features.device)
    binner = Binner(features, float(features.norm(dim=1).max()), 256, features.device)
    codes, fused_codes = torch.empty(2, 40, 600, dtype=torch.uint8)
    binner(unembedding, unembedding.double().norm(dim=1), codes, TorchLoops())
    binner(unembedding, unembedding.double().norm(dim=1), fused_codes, FusedLoops())
    bounds = TorchLoops().bounds(codes, labels, 10**6)
    assert_same(fused_codes, codes)
    assert_same(FusedLoops().bounds(codes, labels, 10**6), bounds)
    token, _, iou = brute_force(features, unembedding, labelled, area, top=40)
    ranked = bounds.T[:4].gather(1, token[:4])
    assert (ranked >= iou[:4]).all()
    assert (ranked >= iou[:4, :1]).float().mean() < 0.15


def test_several_threads_and_memory_mapped_features(tmp_path, monkeypatch):
    features, *rest = problem = make(6)
    features.numpy().tofile(tmp_path / "features")
    mapped = torch.from_file(str(tmp_path / "features"), size=features.numel()).view_as(features)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    assert_brute_force(best_detectors(mapped, *rest), *problem)


@both_paths
@pytest.mark.parametrize(
    ("sizes", "times"), [((4000, 40, 16), 1), ((1500, 200, 700), 2), ((300, 1500, 4, 60), 1)]
)
def test_tensors_stay_within_the_budget(find, sizes, times):
    features, *rest = make(7, *sizes)
    problem = (features.bfloat16(), *rest)
    memory = times * least_memory(problem)
    with torch.profiler.profile(profile_memory=True) as profile:
        find(*problem, memory=memory)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert memory / 10 < held.max() <= memory


def test_the_torch_path_travels_by_value():
    from nnsight.intervention.serialization import loads

    from vlm_lens.remote.shipping import serialise

    sent = zstandard.decompress(serialise([search]))
    assert not any(name in sent for name in (b"numba", b"numpy"))
    arrived, problem = loads(sent)[0], make(11)
    assert arrived is not search
    assert_brute_force(arrived(*problem), *problem)


def test_bad_input_is_named():
    features, unembedding, labelled, area = make(8)
    with pytest.raises(InputError, match=r"got \[200, 8\], \[8, 60\]"):
        best_detectors(features, unembedding.T, labelled, area)
    with pytest.raises(InputError, match="more labelled pixels than area"):
        best_detectors(features, unembedding, labelled * 9, area)
    with pytest.raises(InputError, match="`labelled` holds a negative"):
        best_detectors(features, unembedding, -labelled, area)
    with pytest.raises(InputError, match="missed"):
        best_detectors(features, unembedding, labelled, area, missed=area)
    with pytest.raises(InputError, match="`top`"):
        best_detectors(features, unembedding, labelled, area, top=0)
    with pytest.raises(NonFiniteError, match="`features`"):
        best_detectors(features / 0, unembedding, labelled, area)
    with pytest.raises(NonFiniteError, match="`unembedding`"):
        best_detectors(features, unembedding * math.nan, labelled, area)


def test_no_patches_means_no_detectors():
    features, unembedding, labelled, area = make(8)
    assert best_detectors(features[:0], unembedding, labelled[:0], area[:0]).token.tolist() == [-1] * 5


def test_frozen_counts_by_photo():
    features, unembedding, labelled, area = make(9)
    photo, missed = torch.arange(200) // 50, torch.randint(0, 9, (4, 5)) * torch.tensor([1, 1, 1, 1, 0])
    found = best_detectors(features, unembedding, labelled, area, missed=missed.sum(0))
    frozen = unembedding[found.token], found.threshold
    counts = detector_counts(features, *frozen, labelled.to_sparse(), area, photo=photo, missed=missed)
    assert_same(count_scores(counts)["iou"], found.iou)

    one = slice(100, 150)
    fires = features[one] @ frozen[0][1] >= found.threshold[1]
    assert counts["fired"][2, 1] == area[one][fires].sum()
    assert counts["intersection"][2, 1] == labelled[one][fires, 1].sum()
    assert counts["labelled"][2, 1] == labelled[one, 1].sum() + missed[2, 1]
    alone = detector_counts(features[one], *frozen, labelled[one], area[one], missed=missed[2])
    assert_same(alone, {name: value[2:3] for name, value in counts.items()})


def test_what_was_not_measured_is_nan():
    """The second concept has no detector, and the third is on no held-out photo."""
    labelled, threshold = torch.tensor([[3, 1, 0], [1, 0, 0]]), torch.tensor([0, math.nan, 0])
    counts = detector_counts(
        torch.tensor([[1.0], [-1]]), torch.ones(3, 1), threshold, labelled, torch.tensor([6, 6])
    )
    scores = count_scores(counts)
    assert [scores[name][0].item() for name in ("iou", "precision", "recall")] == [3 / 7, 3 / 6, 3 / 4]
    assert all(value[1:].isnan().all() for value in scores.values())


def test_pool_search_streams_and_comes_close():
    features, unembedding, labelled, area = make(10, patches=900, vocab=1500)
    parts = list(zip(*(x.split([100, 0, 500, 300]) for x in (features, labelled, area)), strict=True))
    with torch.autocast("cpu", torch.bfloat16):
        moments = reduce(merge_moments, [pool_moments(*part) for part in parts])
        pool = choose_pool(moments, unembedding, size=16)
        histograms = reduce(add_counts, [pool_histograms(x, pool, *labels) for x, *labels in parts])
        found = pool_detectors(pool, histograms, top=2)
    assert_close(moments, pool_moments(features, labelled, area))
    assert_same(histograms, pool_histograms(features, pool, labelled.to_sparse(), area))

    scores = (features.double() @ unembedding.double().T).numpy()
    mean = np.average(scores, 0, area.numpy())
    spread = np.sqrt(np.average((scores - mean) ** 2, 0, area.numpy()))
    standardised = (np.average(scores, 0, labelled[:, 0].numpy()) - mean) / spread
    assert pool["token"][0].tolist() == sorted(np.argsort(-standardised)[:16])

    counts = detector_counts(features, unembedding[found.token], found.threshold, labelled, area)
    assert_same(count_scores(counts)["iou"], found.iou)
    exact = best_detectors(features, unembedding, labelled, area)
    assert found.token[4] == -1 and (found.top_iou[:4, 1] <= found.iou[:4]).all()
    assert (found.iou <= exact.iou)[:4].all() and (found.iou > 0.95 * exact.iou)[:3].all()
