"""Dry runs of a local model, against what the runs then take. `benchmarks/rehearsal.py` does so at full width."""

import pytest

import vlm_lens as vl
from vlm_lens.cli import main
from vlm_lens.model.allocations import Allocations
from vlm_lens.testing.large import write_gemma3_27b

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_gemma3_27b(tmp_path_factory.mktemp("large"))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_probes_plan_follows_what_the_probe_itself_makes(gemma, photos, needs_grad):
    @vl.probe("blocks.0.hook_visual", needs_grad=needs_grad)
    def wasteful(x, ctx):
        return x.new_ones(5_000_000).sum()

    plan = vl.dry_run.probe(gemma, photos, wasteful)
    with Allocations() as allocations:
        gemma.probe(photos[:1], wasteful, progress=False)
    assert plan.total.memory == pytest.approx(allocations.peak, rel=0.1)
    assert plan.peak - plan.total.memory == gemma.hf_model.get_memory_footprint()


def test_a_plan_grows_with_the_batch_and_with_kept_samples(gemma, photos):
    kept = vl.probe("blocks.0.hook_visual", reduce="none")(lambda x, ctx: x)
    few, many, batched = (
        vl.dry_run.probe(gemma, photos * times, kept, batch_size=size)
        for times, size in [(1, 1), (100, 1), (1, 4)]
    )
    assert many.disk == pytest.approx(100 * few.disk, rel=0.05)
    assert batched.total.memory > 2 * few.total.memory and batched.disk == few.disk


@pytest.mark.slow
def test_a_studys_disk_is_foreseen(gemma, tmp_path):
    data = vl.data.coco_panoptic(vl.testing.write_coco(tmp_path / "coco", 6, 6))
    options = {"sites": "blocks.*.hook_visual", "transports": "identity", "controls": "none", "draws": 20}
    plan = vl.dry_run.dissect(gemma, data, **options)
    vl.dissect(gemma, data, tmp_path / "out", progress=False, **options)
    stored = sum(path.stat().st_size for path in (tmp_path / "out" / "store").rglob("photos/*.safetensors"))
    assert plan.disk == pytest.approx(stored, rel=0.25)


def test_a_model_without_weights_is_planned_in_its_dtype(folder, photos):
    model = vl.dry_run.weightless(folder)
    ridge, blend = (vl.dry_run.fit_transport(model, photos, method) for method in ("ridge", "blend"))
    assert ridge.weights == pytest.approx(2 * 27.4e9, rel=0.005) and "bfloat16" in repr(ridge)
    assert [stage.name for stage in blend.stages] == ["Gradients", "Transports"]
    assert ridge.weights < ridge.peak < blend.peak


def test_the_command_plans_for_both_places_or_for_the_one_that_can(folder, photos, tmp_path, capsys):
    def printed(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, arguments), "--dry-run", "--out", str(tmp_path / "out")])
        return capsys.readouterr().out

    study = printed("dissect", folder, "--preset", "gemma3-27b", "--device", "cuda")
    assert all(words in study for words in ("With --remote:", "Locally, on cuda", "54.9 GB", "Disk"))
    photos[0].save(tmp_path / "a.png")
    fit = printed("fit", folder, tmp_path / "a.png", "--method", "tuned", "--device", "cpu")
    assert "would be refused" in fit and "109.7 GB" in fit and not (tmp_path / "out").exists()
