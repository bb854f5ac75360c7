"""The passes over made-up sentences, by which compiled code is checked."""

import pytest
import torch

from hvdlm.checkpoint.models import fill
from hvdlm.config.schema import LoraConfig, ModelConfig, TrainConfig
from hvdlm.model.lora import add_adapters, initial_adapters
from hvdlm.model.transformer import new_model
from hvdlm.optim.parameters import FlatParameters
from hvdlm.training.backprop import Backprop
from hvdlm.training.mixed_precision import Precision


def test_a_trial_does_not_count_the_gradients_of_the_step_before_it():
    """A run with a budget compiles after its first step."""
    model = new_model(ModelConfig(layers=1, dim=16, heads=2, ffn_dim=24), 50, 0)
    flat = FlatParameters(model)
    backprop = Backprop(model, TrainConfig(), Precision(torch.float32, compile=False))
    weights = list(model.parameters())
    expected = backprop.trial(32, gradients_of=weights)
    flat.grads.fill_(1)
    torch.testing.assert_close(backprop.trial(32, gradients_of=weights), expected)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_alone_does_not_fail_the_check_of_adapters_with_a_large_scale(seed, monkeypatch):
    model = new_model(ModelConfig(layers=2, dim=32, heads=2, ffn_dim=40), 100, seed)
    add_adapters(model, LoraConfig(rank=1, alpha=128))
    fill(model, initial_adapters(model, seed))
    FlatParameters(model)
    backprop = Backprop(model, TrainConfig(batch_tokens=200), Precision(torch.float32, compile=True))

    def in_bf16(flex):
        backprop.precision = Precision(torch.bfloat16, compile=True)
        return backprop._eager._replace()

    monkeypatch.setattr(backprop, "_compile", in_bf16)
    backprop.speed_up()
    assert backprop.compiled
