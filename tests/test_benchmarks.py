"""The peers' benchmark compares like with like, and what was tuned for it is still right. Nothing is timed."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vlm_lens as vl
from vlm_lens.errors import InputError, SiteError
from vlm_lens.probes.on_server.lens import BLOCK, _top

RUN = Path(__file__).parents[1] / "benchmarks" / "peers" / "run.py"
HEAVY = {
    "torch",
    "transformers",
    "transformer_lens",
    "nnsight",
    "numpy",
    "pandas",
    "xarray",
    "matplotlib",
    "PIL",
}
HELP = """
import sys
from vlm_lens.cli import app
for command in [[], *([c.name or c.callback.__name__.replace("_", "-")] for c in app.registered_commands)]:
    app([*command, "--help"], standalone_mode=False)
print("\\n", *sys.modules)
"""
# In a process of its own, since importing nnsight changes every object.
AGREEMENT = """
import json
from cases import ANALYSES, OURS
from measure import Models, tiny_checkpoint, times
import vlm_lens as vl
photos, found = [vl.testing.photo(seed=seed) for seed in range(2)], {}
with tiny_checkpoint() as folder:
    models = Models(folder, "cpu")
    for name, analysis in ANALYSES.items():
        answers = {who: analysis.run(who, models[own], photos) for who, own in analysis.contenders.items()}
        ours = models[analysis.contenders[OURS]]
        found[name] = {
            "gaps": [analysis.gap(answers[OURS], answer) for answer in answers.values()],
            "other": analysis.gap(answers[OURS], analysis.run(OURS, ours, [photos[1]] * 2)),
        }
    found["cka"]["laps"] = [own["laps"] for own in times(ANALYSES["cka"], models, photos, 2).values()]
print(json.dumps(found))
"""


def run(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_help_imports_no_heavy_library():
    output = run("-c", HELP)
    loaded = set(output.splitlines()[-1].split())
    assert output.count("Usage:") > 8 and "typer" in loaded and not loaded & HEAVY


@pytest.mark.slow
def test_every_peer_gives_our_numbers():
    pytest.importorskip("ckatorch")
    found = json.loads(run("-c", AGREEMENT, cwd=RUN.parent).splitlines()[-1])
    for name, own in found.items():
        assert len(own["gaps"]) >= 4 and max(own["gaps"]) < 1e-5 < own["other"], name
    # Everyone ran all 3 blocks of the tower and 4 of the language model, though the photo had been seen.
    assert found["cka"]["laps"] == [8] * 5


def test_a_lead_on_one_measure_does_not_hide_a_loss_on_the_other():
    verdict = runpy.run_path(str(RUN))["verdict"]
    assert [verdict(0.5, 1.06), verdict(1.04, 0.9), verdict(0.96, 1.04)] == ["behind", "ahead", "level"]


@pytest.mark.parametrize("width", [3, 5 * BLOCK + 1, 9 * BLOCK, 9 * BLOCK + 17])
def test_the_lens_finds_the_top_words_block_by_block(width):
    x = torch.rand(40, width, generator=torch.Generator().manual_seed(0))
    x[0, -3:] += 1  # all in the last block, or after it
    x[1, :3] += 1
    values, ids = _top(x, 5)
    expected = x.topk(min(5, width))
    assert torch.equal(values, expected.values) and torch.equal(ids, expected.indices)


def test_cka_refuses_to_pool_onto_tokens_without_a_place(tiny, photos):
    probe = vl.probes.CKA(["vision_encoder.*.hook_resid_post", "blocks.*.hook_visual"])
    with pytest.raises(SiteError, match="no place in the photo"):
        tiny("idefics").probe(photos[0], probe, progress=False)


def test_look_wants_a_model_and_not_its_name(photos):
    with pytest.raises(InputError, match=r"from vl\.load"):
        vl.look("org/name", photos[0])
