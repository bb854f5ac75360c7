"""`optim.average`, through real runs."""

import pytest
import torch

from tests.support import SGD, records, same_weights, tensors, train

AVERAGE = ["optim.average=0.5", "optim.schedule=constant"]


def latest(run_dir):
    stored = tensors(run_dir, "training.safetensors")
    return {name.removeprefix("latest/"): weight for name, weight in stored.items() if name.startswith("latest/")}


def test_the_model_is_the_average_and_training_goes_on_from_the_latest_weights(cli, data):
    expected = {}
    for step, share in [(2, 1), (3, 2 / 3), (4, 2 / 4)]:
        cli("train", *data.words, AVERAGE[1], f"train.stop_after_steps={step}", "run_dir=plain").ok()
        plain = tensors("plain")
        expected = {name: expected.get(name, weight).lerp(weight, share) for name, weight in plain.items()}
    for step in (3, 4):
        cli("train", *data.words, *AVERAGE, f"train.stop_after_steps={step}", "run_dir=run").ok()
    torch.testing.assert_close(tensors("run"), expected)
    torch.testing.assert_close(latest("run"), plain)


@pytest.mark.slow
def test_it_is_what_is_evaluated_and_is_the_same_on_any_ranks(cli, data):
    words = [*data.words, *SGD, *AVERAGE, "data.epoch_split=2"]
    cli("train", *words, "run_dir=alone").ok()
    assert cli("ppl", "alone", data.dev, "--json").json["ppl"] == pytest.approx(records("alone")[-1]["dev_ppl"], 1e-5)
    cli("train", *words, "optim.average=null", "run_dir=plain").ok()
    torch.testing.assert_close(latest("alone"), tensors("plain"))
    train(2, *words, "sync.shard_optimizer=true", "train.stop_after_steps=5", "run_dir=run")
    train(3, "run_dir=run")
    same_weights("alone", "run")


def test_a_resume_may_turn_it_on_and_off(cli, data):
    cli("train", *data.words, "train.stop_after_steps=2", "run_dir=run").ok()
    cli("train", "run_dir=run", *AVERAGE, "train.stop_after_steps=4").ok()
    assert latest("run").keys() == tensors("run").keys()
    cli("train", "run_dir=run", "sync.reduce_type=param").refused("optim.average=null")
    cli("train", "run_dir=run", "optim.average=null").ok()
    assert not latest("run")
