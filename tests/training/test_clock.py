"""Runs that follow the clock. Time is simulated, and all else is real."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdlm.checkpoint import store
from hvdlm.config import overrides
from hvdlm.config.sizing.course import Costs, Course, stated_epochs
from hvdlm.config.sizing.defaults import regularisation
from hvdlm.config.sizing.rules import CorpusSize
from tests.support import Rank, records, same_weights, total, train

BUDGET = ["train.epochs=null", "train.budget_minutes=10", "train.compile=false", "train.precision=fp32"]
NOW = 4_000_000_000


def timed(ranks, *words, time, env=None):
    """Returns rank 0's result. `time` has the arguments of `simulated_time`."""
    words, prepare = [*words, "log.every_steps=1"], ("simulated_time", *time)
    if ranks == 1:
        return Rank(words, env, prepare=prepare).wait().ok()
    return train(ranks, *words, prepare=dict.fromkeys(range(ranks), prepare))


def elapsed():
    return float(Path("elapsed").read_text())


def check_schedule(run_dir):
    steps, final = records(run_dir, "step"), store.newest(Path(run_dir))
    peak = final.config.optim.lr
    assert final.is_finished and final.dev_ppl and steps[-1]["progress"] == 1
    assert steps[-1]["lr"] < 0.02 * peak and max(record["lr"] for record in steps) > 0.95 * peak
    falling = [record for record in steps if record["progress"] > 0.05]
    for before, after in pairwise(falling):
        assert 0 < before["lr"] - after["lr"] < 0.04 * peak * (after["step"] - before["step"])


@pytest.mark.parametrize(
    ("ranks", "step_seconds", "words"),
    [
        (1, (2, 6), []),
        pytest.param(1, (4, 4), [], marks=pytest.mark.slow),
        pytest.param(2, (4, 2), [], marks=pytest.mark.slow),
        pytest.param(
            2, (2, 6), ["sync.reduce_type=param", "sync.sync_step=4", "sync.overlap_steps=2"], marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_ends_on_time_and_cooled_down_whatever_the_speed_becomes(data, ranks, step_seconds, words):
    timed(ranks, *data.words, *BUDGET, *words, "run_dir=run", time=(NOW, *step_seconds, 20))
    assert 0.97 * 600 < elapsed() <= 600
    check_schedule("run")

    config = store.newest(Path("run")).config
    assert total("run", "tokens") == pytest.approx(config.train.epochs * data.tokens, rel=0.02)
    wanted = regularisation(config, {}, CorpusSize(data.tokens, 300, data.tokens, 600))
    assert config.optim.weight_decay == pytest.approx(wanted["optim.weight_decay"], rel=0.15)
    assert config.optim.average == pytest.approx(wanted["optim.average"], rel=0.25)


@pytest.mark.slow
def test_the_slower_steps_of_the_whole_softmax_get_their_time_and_no_more(data):
    timed(1, *data.words, *BUDGET, "train.sampled_softmax=128", "run_dir=run", time=(NOW, 6))
    assert 0.98 * 600 < elapsed() <= 600
    check_schedule("run")


@pytest.mark.slow
@pytest.mark.parametrize("in_evaluation", [False, True])
def test_one_stall_costs_only_its_own_time(data, run, in_evaluation):
    step = records(run)[0]["step"] if in_evaluation else 3
    timed(1, *data.words, *BUDGET, "run_dir=run", time=(NOW, 2, None, 0, (step, in_evaluation, 120)))
    assert 0.97 * 600 < elapsed() <= 600 and records("run")[0]["step"] == records(run)[0]["step"]
    check_schedule("run")


@pytest.mark.slow
def test_a_config_yaml_that_is_older_than_the_checkpoint_keeps_the_clock(data):
    timed(1, *data.words, *BUDGET, "run_dir=run", "train.stop_after_steps=10", time=(NOW, 2, 4, 20))
    older = Path("run/config.yaml").read_text()
    timed(1, "run_dir=run", "train.stop_after_steps=60", time=(NOW + 1000, 2, 4, 20))
    Path("run/config.yaml").write_text(older)
    timed(1, "run/config.yaml", "train.stop_after_steps=61", time=(NOW + 2000, 4))
    latest = store.newest(Path("run")).run
    assert latest["course"] and not latest["asked"].keys() & {"optim.weight_decay", "optim.average"}
    assert "train.epochs" not in latest["asked"]


@pytest.mark.slow
def test_what_was_given_stays(data):
    timed(1, *data.words, *BUDGET, "optim.weight_decay=0.3", "optim.average=null", "run_dir=run", time=(NOW, 6))
    optim = store.newest(Path("run")).config.optim
    assert (optim.weight_decay, optim.average) == (0.3, None)


@pytest.mark.slow
def test_jobs_share_a_budget_and_the_stored_decisions_give_the_same_model(data):
    words = *data.words, *BUDGET
    first = timed(1, *words, "run_dir=run", time=(NOW, 4), env={"SLURM_JOB_END_TIME": str(NOW + 260)})
    assert "will span several jobs" in first.err and "stopped" in first.err
    spent = elapsed()
    assert 150 < spent < 200

    second = timed(1, "run/config.yaml", time=(NOW + 86_400, 2))
    assert "are left" in second.err and "span" not in second.err and "changes from" not in second.err
    assert 0.97 * 600 < spent + elapsed() <= 600
    check_schedule("run")

    legs = store.newest(Path("run")).run["course"]["legs"]
    steps_left = {leg["step"]: leg["last_step"] - leg["step"] for leg in legs}
    Rank([*words, "run_dir=replayed"], prepare=("decisions", steps_left)).wait().ok()
    same_weights("run", "replayed", 0)


@pytest.mark.slow
def test_a_job_that_is_nearly_as_long_as_the_budget_finishes_the_run(data):
    result = timed(1, *data.words, *BUDGET, "run_dir=run", time=(NOW, 2, 6), env={"SLURM_JOB_END_TIME": str(NOW + 600)})
    assert "span" not in result.err and 520 < elapsed() <= 540
    check_schedule("run")


@pytest.mark.slow
def test_one_very_long_line_is_cut_where_the_time_is_up(data, corpus_of):
    corpus = corpus_of([" ".join(data.train_text.read_text().split() * 8)])
    timed(1, *data.words, *BUDGET, f"data.train={corpus}", "model.max_len=64", "run_dir=run", time=(NOW, 6))
    assert 0.97 * 600 < elapsed() <= 600 and store.newest(Path("run")).config.train.epochs < 0.5
    check_schedule("run")


@pytest.mark.slow
def test_a_table_gets_whole_epochs(data):
    timed(1, *data.words, *BUDGET, "model.family=plus", "run_dir=run", time=(NOW, 4))
    assert elapsed() <= 600 and [record["sentences"] for record in records("run")] == [300] * 3
    check_schedule("run")


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["linear", "wsd"])
def test_a_run_with_a_budget_can_be_made_longer(cli, data, schedule):
    timed(1, *data.words, *BUDGET, f"optim.schedule={schedule}", "run_dir=run", time=(NOW, 10))
    epochs = store.newest(Path("run")).config.train.epochs
    assert (
        epochs % 1
        and "Nothing to do" in cli("train", *data.words, *BUDGET, f"optim.schedule={schedule}", "run_dir=run").ok().err
    )
    cli("train", "run_dir=run", "train.epochs=3").ok()
    assert [record["tokens"] for record in records("run")] == [data.tokens] * 3
    assert store.find(f"run/epochs-{epochs}").config.train.epochs == epochs


@given(st.lists(st.integers(0, 500), min_size=1, max_size=30), st.booleans())
def test_the_schedule_never_jumps_or_goes_back(steps_left, whole_epochs):
    course, done = Course(most_epochs=5), 0
    for step, left in enumerate(steps_left):
        course = course.bent(step, step / 10, left, 10, whole_epochs)
        leg = course.leg_of(step + 1)
        assert leg.done_after(step, step / 10) == done
        before, done = done, leg.done_after(step + 1, (step + 1) / 10)
        assert before < done <= before + 0.25
        if done == 1:
            break


def test_the_pauses_that_will_come_are_counted():
    costs = Costs(step=1, pause=10, ending=5)
    assert [costs.steps_within(seconds, 100, 0.5) for seconds in (-3, 50, 60, 70, 1000)] == [0, 45, 49, 55, 905]


@given(st.floats(1e-9, 50), st.integers(1, 3000))
def test_stated_epochs_end_in_the_right_sub_epoch(epochs, split):
    sub_epochs = int(epochs * split) + 1
    stated = stated_epochs(epochs, split, sub_epochs, sub_epochs)
    assert overrides.build({"train.epochs": stated, "data.epoch_split": split}).sub_epochs == sub_epochs
    assert stated == pytest.approx(epochs, abs=0.01 / split)


@pytest.mark.slow
def test_the_time_of_horovodrun_counts():
    said = "from hvdlm.cli import train; import os; print('began', train._job_began(train.detect(os.environ)))"
    with subprocess.Popen(["horovodrun", "-np", "1", sys.executable, "-c", said], stdout=subprocess.PIPE) as job:
        launched = psutil.Process(job.pid).create_time()
        assert float(job.communicate()[0].split()[-1]) == pytest.approx(launched, abs=0.1)
