"""The step with CUDA graphs around its pass and its update, with real values, on a CPU's stand-in for graphs."""

from unittest.mock import patch

import pytest

import hvdlm
from hvdlm.config import overrides
from hvdlm.training.cuda_graph import GraphedStep
from tests.cpu_graphs import graphs_on_a_cpu
from tests.support import Process, rank_env, records, same_weights

PARAM = "sync.reduce_type=param sync.period_growth=null sync.sync_step=3"


def fit(words, name, graphs_of=None):
    """Returns how many updates were replayed."""
    update = GraphedStep.update
    with graphs_on_a_cpu(graphs_of), patch.object(GraphedStep, "update", autospec=True, side_effect=update) as replayed:
        words = [*words, f"run_dir={name}", f"train.cuda_graphs={bool(graphs_of)}"]
        hvdlm.fit(None, overrides.from_words(words))
    return replayed.call_count


def assert_same_runs(first, second):
    same_weights(first, second, 1e-4)
    for ours, plain in zip(records(first), records(second), strict=True):
        assert (ours["tokens"], ours["sentences"]) == (plain["tokens"], plain["sentences"])
        assert (ours["train_loss"], ours["dev_ppl"]) == pytest.approx((plain["train_loss"], plain["dev_ppl"]), 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        "optim.average=0.3 model.dropout=0.1",
        "optim.name=sgd optim.momentum=0.5",
        "model.family=plus train.epochs=2",
        "train.micro_batch_tokens=100",
        "train.sampled_softmax=128",
    ],
)
def test_it_trains_as_the_plain_step_does_and_its_trial_leaves_no_trace(data, settings):
    words = [*data.words, *settings.split()]
    assert fit(words, "plain") == 0 and fit(words, "recorded", list) > 10
    assert_same_runs("recorded", "plain")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "model.family=llama",
        "model.family=plus",
        "sync.shard_optimizer=true train.micro_batch_tokens=100",
        f"{PARAM} sync.overlap_steps=2 model.family=plus",
        # Few bits would magnify the last bit of the rate, which a graph has in float32. SGD takes it so anyway.
        "sync.grad_bits=4 optim.name=sgd",
    ],
)
def test_ranks_with_and_without_a_graph_train_together(data, settings):
    words = [*data.words, *settings.split()]
    for name, graphs in [("plain", [None, None]), ("mixed", [list, None])]:
        ranks = [Process(fit_quietly, (words, name, each), env) for each, env in zip(graphs, rank_env(2), strict=True)]
        replayed = [int(rank.wait().ok().out) for rank in ranks]
        assert (replayed[0] > 10) == (name == "mixed") and replayed[1] == 0
    assert_same_runs("mixed", "plain")


def fit_quietly(*arguments):
    print(fit(*arguments))


def test_a_graph_that_keeps_the_rate_that_it_was_recorded_with_is_not_used(data, capsys):
    def with_a_fixed_rate(parts):
        forward_backward, update = parts
        scalars = update.__self__._scalars
        recorded = scalars.clone()
        return [forward_backward, lambda: (scalars.copy_(recorded), update())]

    assert fit(data.words, "wrong", with_a_fixed_rate) == 0
    assert "its update differs" in capsys.readouterr().err
    fit(data.words, "plain")
    same_weights("wrong", "plain", 0)


@pytest.mark.cuda
@pytest.mark.parametrize("setting", ["model.family=llama", "model.family=plus", "train.sampled_softmax=256"])
def test_a_cuda_graph_trains_as_the_plain_step_does(data, setting, capsys):
    words = [*data.words, "model.dim=64", setting]
    for name, graphs in [("plain", "false"), ("recorded", "true")]:
        hvdlm.fit(None, overrides.from_words([*words, f"run_dir={name}", f"train.cuda_graphs={graphs}"]))
    said = capsys.readouterr().err
    if "FlexAttention needs an Ampere card" in said:
        pytest.skip("FlexAttention needs Ampere or later")
    assert "A CUDA graph is used" in said and "does not work" not in said, said
    assert records("recorded")[0]["tokens"] == data.tokens
    assert records("recorded")[0]["dev_ppl"] == pytest.approx(records("plain")[0]["dev_ppl"], 0.01)


@pytest.mark.cuda
def test_a_budget_on_a_gpu_chooses_a_model_and_trains_it(data):
    given = {"data.train": str(data.train), "data.dev": str(data.dev), "train.budget_minutes": 0.5, "run_dir": "run"}
    lm = hvdlm.load(hvdlm.fit(None, given))
    assert lm.device.type == "cuda" and min(record["dev_ppl"] for record in records("run")) < len(lm.pieces) / 2
