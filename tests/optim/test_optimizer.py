import copy

import pytest
import torch

from hvdlm.config import ModelConfig, OptimConfig
from hvdlm.model.transformer import new_model
from hvdlm.optim import muon
from hvdlm.optim.flat import FlatParameters
from hvdlm.optim.optimizer import Optimizer, Scope
from hvdlm.optim.schedule import learning_rate, newbob


def make(**options):
    torch.manual_seed(0)
    model = new_model(ModelConfig(layers=2, dim=16, heads=2, ffn_dim=40), 30, 0)
    twin, flat = copy.deepcopy(model), FlatParameters(model)
    return twin, flat, Optimizer(flat, OptimConfig(**options), Scope([flat.pieces]), scale_loss=True)


def step(optimizer, flat, loss=1.0):
    return optimizer.step(0.1, torch.tensor(loss), torch.cat([w.grad.flatten() for w in flat.named.values()]).norm())


def state_of(optimizer):
    return {held.name: held.tensor.clone() for held in optimizer.state.entries}


def test_weights_of_odd_sizes_start_aligned():
    model = new_model(ModelConfig(layers=1, dim=6, heads=1, ffn_dim=13, bias=True), 31, 0)
    before = copy.deepcopy(model.state_dict())
    flat = FlatParameters(model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(w.data_ptr() % 64 == 0 and w.grad.data_ptr() % 64 == 0 for w in model.parameters())
    flat.weights.zero_()
    assert not any(weight.any() for weight in model.parameters())


@pytest.mark.parametrize(("name", "tolerance"), [("adamw", 1e-5), ("sgd", 1e-5), ("muon", 0.05)])
def test_steps_equal_torchs_own(name, tolerance):
    twin, flat, ours = make(name=name, momentum=0.8, weight_decay=0.1)
    start, named = flat.weights.clone(), dict(twin.named_parameters())
    hidden = [w for n, w in named.items() if name == "muon" and w.dim() == 2 and n.startswith("blocks")]
    groups = [
        {"params": [w], "weight_decay": 0.1 * (w.dim() == 2)} for w in named.values() if all(w is not h for h in hidden)
    ]
    theirs = [torch.optim.SGD(groups, 0.1, 0.8) if name == "sgd" else torch.optim.AdamW(groups, 0.1, (0.9, 0.98))]
    if hidden:  # in bf16, hence the tolerance
        theirs.append(torch.optim.Muon(hidden, 0.1, 0.1, 0.8, adjust_lr_fn="match_rms_adamw"))
    for _ in range(3):
        flat.grads.normal_()
        for key, weight in named.items():
            weight.grad = flat.named[key].grad.clone()
        flat.grads *= ours.loss_scale
        assert step(ours, flat)
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        for optimizer in theirs:
            optimizer.step()
    for key, before in flat.views(start).items():
        assert (flat.named[key] - named[key]).norm() < tolerance * 2 * (named[key] - before).norm(), key


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon"])
@pytest.mark.parametrize(("grad", "loss"), [(torch.nan, 1.0), (torch.inf, 1.0), (1.0, torch.nan)])
def test_a_non_finite_step_changes_only_the_loss_scale(name, grad, loss):
    _, flat, optimizer = make(name=name, momentum=0.8)
    flat.grads.normal_()
    step(optimizer, flat)
    weights, state = flat.weights.clone(), state_of(optimizer)
    flat.named["blocks.0.up.weight"].grad[3, 3] = grad
    assert not step(optimizer, flat, loss) and torch.equal(flat.weights, weights)
    expected = {**state, "loss_scale": state["loss_scale"] / 2, "finite_steps": torch.zeros(())}
    torch.testing.assert_close(state_of(optimizer), expected, atol=0, rtol=0)


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_the_gram_iteration_equals_the_plain_one(rank):
    torch.manual_seed(0)
    x = torch.randn(3, 64, rank) @ torch.randn(3, rank, 200)
    plain = muon._iterate((x / x.norm(dim=(1, 2), keepdim=True)).double())
    assert (muon.orthogonalize(x) - plain).norm() < 0.01 * plain.norm()
    assert not muon.orthogonalize(torch.zeros(1, 4, 9)).any()


@pytest.mark.parametrize(("rank", "columns"), [(1, 700), (30, 700), (400, 700), (400, 400)])
def test_halved_symmetric_products_equal_whole_ones(rank, columns):
    torch.manual_seed(0)
    x = torch.randn(1, 400, rank) @ torch.randn(1, rank, columns)
    plain = muon._iterate((x / x.norm()).double())
    assert (muon.orthogonalize(x) - plain).norm() < 0.01 * plain.norm()


def test_schedules():
    def rates(schedule):
        return [learning_rate(OptimConfig(lr=2, warmup=0.2, schedule=schedule), p, 0.5) for p in (0.1, 0.2, 0.4, 1)]

    assert rates("linear") == pytest.approx([0.5, 1, 0.75, 0]) and rates("newbob") == rates("constant") == [
        0.5,
        1,
        1,
        1,
    ]
    assert rates("cosine") == pytest.approx([0.5, 1, 0.853553, 0])
    config = OptimConfig(schedule="newbob")
    assert [newbob(config, 1, ppls) for ppls in ([100], [100, 99], [100, 99.6], [100, 120])] == [1, 1, 0.8, 0.8]
