"""The quick version of tests/combinations.py. `make soak` draws 300."""

import pytest

from tests import combinations


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return combinations.make_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))])
def test_drawn_settings_with_a_drawn_fault(inputs, seed):
    combinations.check(seed, inputs)


def test_a_rank_lost_between_the_two_averages_that_end_a_sub_epoch(inputs, tmp_path):
    words = [*combinations.PARAM.split(), "sync.overlap_steps=4", f"data.train={inputs}/train.h5"]
    reference = combinations.Reference(combinations.Combination(words, ranks=2), tmp_path)
    averaged = [step for step, known in reference.steps[1].items() if "weights" in known]
    assert len(averaged) > 2  # with no average before those two, a stale position would be step 0, which is not saved
    site = next(note["site"] for note in reference.notes[1][1] if "_leave < settle" in note.get("site", ""))
    assert reference.check_fault(1, victim=1, fault=[site, 1, "kill"])
