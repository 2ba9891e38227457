"""The mechanism behind every output: the lock, whose work it is, and what publishing changes."""

import pytest
import torch
from faults import elsewhere, everything

from vlm_lens.errors import InputError
from vlm_lens.storage.files import write_tensors, write_text
from vlm_lens.storage.outputs import claim, reserve
from vlm_lens.storage.processes import Processes


@pytest.fixture(params=[None, "main.safetensors"], ids=["file", "folder"])
def take(request, tmp_path):
    return lambda run, **options: claim(tmp_path / "new" / "out", run, main=request.param, **options)


def finish(output):
    with output.publishing():
        write_tensors(output.file, "test", 1, {"x": torch.ones(1)}, {}, output.keys)


def enter(claimed):
    with claimed as output:
        return output


def test_a_claim_that_did_no_work_leaves_nothing(take, tmp_path):
    with pytest.raises(KeyboardInterrupt), take("a") as output:
        output.work.mkdir(parents=True)
        output.also_known_as("b")
        raise KeyboardInterrupt
    assert not everything(tmp_path)


def test_a_second_claimant_is_refused_even_with_overwrite(take):
    with take("a"), pytest.raises(InputError, match="Another run is writing"):
        elsewhere(lambda: enter(take("a", overwrite=True)))
    assert not elsewhere(lambda: enter(take("a"))).finished


def test_a_command_can_claim_what_it_reserved(tmp_path):
    with reserve(tmp_path / "out", overwrite=False):
        finish(enter(claim(tmp_path / "out", "a")))
        with pytest.raises(InputError, match="Another run is writing"):
            elsewhere(lambda: enter(claim(tmp_path / "out", "a")))


def test_work_resumes_under_either_key_and_is_no_other_runs(take):
    with take("a") as output:
        write_text(output.work / "part", "kept")
        output.also_known_as("b")
    for other in ("c", None):
        with pytest.raises(InputError, match=r"unfinished.*--overwrite"):
            enter(take(other))
    with take("b") as output:
        assert (output.work / "part").read_text() == "kept" and not output.finished
        finish(output)
    assert not output.work.exists() and enter(take("a")).finished and enter(take("b")).finished


def test_a_finished_run_stays_until_the_next_is_published(take):
    with take("a") as output:
        finish(output)
    before = output.file.read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        enter(take("b"))
    with take("b", overwrite=True) as output:
        write_text(output.work / "part", "")
    with take("c", overwrite=True) as output:
        assert output.file.read_bytes() == before and not list(output.work.parent.rglob("part"))
        finish(output)
    assert enter(take("c")).finished


def test_taking_over_needs_overwrite_and_drops_the_work(take):
    with take("a") as output:
        write_text(output.work / "part", "")
        with pytest.raises(InputError, match=r"other photos.*--overwrite"):
            output.take_over("it had other photos")
    with take("a", overwrite=True) as output:
        assert (output.work / "part").exists()
        output.take_over("it had other photos")
        assert not output.work.exists()


def test_shares_are_consecutive_and_nearly_equal():
    processes = Processes()
    processes.count = 3
    shares = []
    for processes.rank in range(3):
        shares.append(processes.share(list(range(7))))
    assert shares == [[0, 1, 2], [3, 4], [5, 6]]
