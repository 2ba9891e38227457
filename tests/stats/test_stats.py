"""Each statistic against an obvious implementation and a known answer."""

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles

import vlm_lens as vl
from vlm_lens.errors import InputError
from vlm_lens.stats.moments import mean_and_error, merge_moments, moments_of
from vlm_lens.stats.pca import balanced_pca, principal_axes


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def feature_space_cka(x, y):
    x, y = (a.double().numpy() - a.double().numpy().mean(0) for a in (x, y))
    return np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def unbiased_hsic(x, y):
    """Song et al. 2012, equation 5."""
    a, b = ((m.double() @ m.double().T).fill_diagonal_(0).numpy() for m in (x, y))
    n = len(a)
    return (
        (np.trace(a @ b) + a.sum() * b.sum() / (n - 1) / (n - 2) - 2 * (a @ b).sum() / (n - 2)) / n / (n - 3)
    )


def test_cka_equals_its_definitions():
    x = noise(30, 12) + 3
    y = x[:, :7] + noise(30, 7, seed=1)
    assert vl.stats.cka(x, y).item() == pytest.approx(feature_space_cka(x, y), abs=1e-5)
    expected = unbiased_hsic(x, y) / np.sqrt(unbiased_hsic(x, x) * unbiased_hsic(y, y))
    assert vl.stats.cka(x, y, unbiased=True).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e15])
def test_cka_ignores_rotation_shift_and_scale(unbiased, scale):
    x, rotation = noise(20, 8), torch.linalg.qr(noise(8, 8, seed=1)).Q
    assert vl.stats.cka(x, (x @ rotation + 50) * scale, unbiased).item() == pytest.approx(1, abs=1e-5)


def test_cka_of_one_dimension_is_squared_correlation():
    x, y = torch.tensor([[1.0], [2], [3], [4]]), torch.tensor([[1.0], [3], [2], [4]])
    assert vl.stats.cka(x, y).item() == pytest.approx(0.8**2)


def test_only_the_biased_cka_has_a_floor_on_noise():
    x, y = noise(256, 5376), noise(256, 5376, seed=1)
    assert vl.stats.cka(x, y).item() == pytest.approx(0.955, abs=0.003)
    assert abs(vl.stats.cka(x, y, unbiased=True).item()) < 0.03


def test_cka_keeps_its_precision_under_autocast_and_in_half():
    x, y = (noise(40, 64) * 6000).half(), (noise(40, 16, seed=1) * 6000).half()
    with torch.autocast("cpu", torch.bfloat16):
        assert vl.stats.cka(x, y).item() == pytest.approx(feature_space_cka(x, y), abs=1e-5)


def test_cka_is_nan_where_undefined_and_refuses_other_tokens():
    assert vl.stats.cka(torch.full((9, 3), 0.1), noise(9, 3)).isnan()
    assert vl.stats.cka(noise(3, 5), noise(3, 5), unbiased=True).isnan()
    with pytest.raises(InputError, match=r"\(4, 2\), \(5, 2\)"):
        vl.stats.cka(noise(4, 2), noise(5, 2))


def log_amplitude(grid, u, v):
    """One coefficient of the DFT, summed term by term."""
    rows, columns, _ = grid.shape
    phases = np.exp(-2j * np.pi * (np.arange(rows)[:, None] * u / rows + np.arange(columns) * v / columns))
    return np.log(np.abs((grid.numpy() * phases[..., None]).sum((0, 1))) + 1e-6).mean()


@pytest.mark.parametrize(
    ("shape", "line"),
    [
        ((8, 8), [(0, 0), (1, 1), (2, 2), (3, 3)]),
        ((5, 5), [(0, 0), (1, 1), (2, 2)]),
        ((6, 12), [(0, 0), (1, 2), (2, 4)]),
        ((7, 5), [(0, 0), (1, 1), (3, 2)]),
    ],
)
def test_the_fourier_curve_equals_a_plain_dft(shape, line):
    grid = noise(*shape, 6)
    expected = [log_amplitude(grid, *point) - log_amplitude(grid, 0, 0) for point in line]
    np.testing.assert_allclose(vl.stats.log_amplitude_curve(grid), expected, atol=1e-4)
    assert vl.stats.relative_log_amplitude(grid).item() == pytest.approx(expected[-1], abs=1e-4)


def test_fourier_of_a_known_wave():
    phase = 2 * torch.pi * 3 / 8 * (torch.arange(8)[:, None] + torch.arange(8))
    grid = (1 + 0.5 * phase.cos())[..., None]  # amplitudes 64 at zero, and 16 at the wave
    assert vl.stats.relative_log_amplitude(grid).item() == pytest.approx(np.log(1 / 4), abs=1e-5)


@pytest.mark.parametrize("width", [6, 200])
def test_balanced_pca_equals_pca_with_the_smaller_set_repeated(width):
    a, b = noise(40, width).double() * torch.linspace(3, 1, width), noise(10, width, seed=1).double() + 2
    points, explained = balanced_pca(a, b)
    repeated = torch.cat([a, b.repeat(4, 1)]).numpy()
    u, s, _ = np.linalg.svd(repeated - repeated.mean(0), full_matrices=False)
    np.testing.assert_allclose(explained, s[:3] ** 2 / (s**2).sum(), rtol=1e-6)
    np.testing.assert_allclose(points.abs(), np.abs(u * s)[:50, :3], atol=1e-6)


def test_pca_of_two_points_has_one_axis():
    points, explained = balanced_pca(torch.zeros(5, 4).double(), torch.tensor([[3.0, 4, 0, 0]]).double())
    np.testing.assert_allclose(points, [[-2.5]] * 5 + [[2.5]])
    np.testing.assert_allclose(explained, [1])


def test_principal_angles():
    a, b = noise(30, 3) @ noise(3, 9, seed=1), noise(20, 3, seed=2) @ noise(3, 9, seed=3)
    expected = np.rad2deg(subspace_angles(noise(3, 9, seed=1).T, noise(3, 9, seed=3).T))[::-1]
    np.testing.assert_allclose(vl.stats.principal_angles(a, b), expected, atol=1e-3)
    turned = torch.tensor([[1.0, 0, 0], [0, 0.5, 3**0.5 / 2]])  # shares x, and tilts y by 60 degrees
    angles = vl.stats.principal_angles(noise(9, 2) @ torch.eye(3)[:2], noise(9, 2, seed=1) @ turned)
    np.testing.assert_allclose(angles, [0, 60], atol=1e-3)


def test_moments_equal_numpy_with_a_large_offset_gaps_and_ragged_ends():
    values = noise(9, 4).double() + 1e8
    values[2, 1] = values[5:, 3] = torch.nan
    state = moments_of(values[8, :3])
    for row in values[:8]:
        state = merge_moments(state, moments_of(row))
    mean, error, count = mean_and_error(state)
    assert count.tolist() == [9, 8, 9, 5]
    np.testing.assert_allclose(mean - 1e8, np.nanmean(values - 1e8, 0), atol=1e-6)
    np.testing.assert_allclose(error, np.nanstd(values - 1e8, 0, ddof=1) / np.sqrt(count.numpy()), rtol=1e-6)


def test_one_observation_has_no_standard_error():
    mean, error, count = mean_and_error(moments_of(torch.tensor([2.0, torch.nan])))
    assert mean[0] == 2 and mean[1].isnan() and error.isnan().all() and count.tolist() == [1, 0]


@pytest.mark.parametrize(
    "scales",
    [
        1 / np.arange(1, 151),
        np.r_[1e4, 1 / np.arange(1, 150)],  # a massive channel
        np.ones(150),  # noise, whose axes stand out least
        np.r_[3, 2, np.zeros(148)],
        np.zeros(150),
    ],
)
def test_the_leading_axes_of_many_tokens_are_numpys(scales):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 150)) * scales @ np.linalg.qr(rng.normal(size=(300, 150)))[0].T
    axes, explained = principal_axes(torch.tensor(rows), 3)
    _, singular, expected = np.linalg.svd(rows)
    rank = min(np.count_nonzero(scales), 3)
    np.testing.assert_allclose(np.abs(expected[:rank] @ axes.numpy()), np.eye(rank), atol=1e-5)
    np.testing.assert_allclose(explained, singular[:rank] ** 2 / (singular**2).sum(), rtol=1e-6)
