"""SmolVLM's tiles and SmolVLM2's video, with their real weights, processors and templates."""

from pathlib import Path

import pytest

import vlm_lens as vl
from vlm_lens.testing.checks import BOX_TOLERANCE
from vlm_lens.testing.oracle import box_errors

pytestmark = pytest.mark.real
TWO_TILES = {"do_image_splitting": True, "size": {"longest_edge": 1024}}
BOTTLES = Path(__file__).parents[3] / "shared" / "inputs" / "video" / "bottle-detection.mp4"


@pytest.fixture(scope="module")
def smolvlm2():
    return vl.load("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", untiled=True, device_map="cpu")


@pytest.mark.slow
def test_tiled_boxes_agree_with_the_oracle(smolvlm):
    tiled = vl.wrap(smolvlm.hf_model, smolvlm.processor, processor_kwargs=TWO_TILES)
    patches = tiled.prepare(vl.testing.photo(700, 300)).patches("blocks.0.hook_visual")[0]
    assert len(patches.grids()) == 3 and patches.overview.sum() == 64
    assert (
        box_errors(tiled, [(700, 300)], ["blocks.0.hook_visual"], most=3)["blocks.0.hook_visual"]
        < BOX_TOLERANCE
    )


@pytest.mark.skipif(not BOTTLES.exists(), reason="needs the video in ../shared/inputs")
@pytest.mark.slow
def test_smolvlm2_reads_a_video(smolvlm2):
    batch = smolvlm2.prepare(vl.Video(BOTTLES, frames=2), "What objects are on the table?")
    said = smolvlm2.tokenizer.decode(batch.inputs["input_ids"][batch.mask("prompt")])
    assert said == "What objects are on the table?"
    assert batch.patches("blocks.0.hook_visual")[0].frame.bincount().tolist() == [64, 64]
    assert "bottle" in smolvlm2.generate(batch, 20)
