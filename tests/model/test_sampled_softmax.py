"""The sampled softmax against its definition, and against the whole softmax that it stands for."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hvdlm.model.kernels.loss import IGNORE, softmax_gradient
from hvdlm.model.kernels.sampled import SampledSoftmax, group_sizes

CPU = torch.device("cpu")


def zipf(size):
    return np.random.default_rng(0).permutation(10**6 // np.arange(1, size + 1))


@pytest.mark.parametrize("counts", [zipf(8000), np.zeros(1025, int), np.array([10**9, *[0] * 5000]), zipf(200_000)])
@pytest.mark.parametrize("groups", [2, 1000, 1024])
def test_each_id_is_in_one_of_exactly_so_many_groups(counts, groups):
    sizes = group_sizes(np.sort(counts)[::-1], groups)
    assert len(sizes) == groups and sizes.min() >= 1 and sizes.sum() == len(counts)


def test_frequent_ids_are_always_drawn_and_the_others_evenly():
    counts = zipf(300)
    sampled, times = SampledSoftmax.of(counts, 60, CPU), np.zeros(300)
    for seed in range(3000):
        sampled.draw(seed)
        assert sampled.group_of[sampled.drawn].tolist() == list(range(60))
        times[sampled.drawn] += 1
    chances = 1 / sampled.size_of[sampled.group_of].numpy()
    assert (times[np.argsort(-counts)[:5]] == 3000).all() and chances.min() < 0.1
    assert times / 3000 == pytest.approx(chances, abs=0.035)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_equals_a_softmax_over_each_tokens_own_stand_ins(has_bias, dtype, tolerance, device):
    torch.manual_seed(0)
    sampled = SampledSoftmax.of(zipf(9000), 2100, torch.device(device))  # a CPU takes two chunks
    sampled.draw(1)
    hidden, weight, bias = (torch.randn(shape).to(device).requires_grad_() for shape in [(400, 4), (9000, 4), 9000])
    targets = torch.cat(
        [sampled.drawn[::21], torch.randint(9000, (290,)).to(device), sampled.drawn.new_full((10,), -1)]
    )
    inputs, scale = [hidden, weight, bias][: 2 + has_bias], torch.tensor(0.5, device=device)
    loss = sampled.summed_loss(hidden, weight, bias if has_bias else None, targets, scale, dtype, softmax_gradient)

    real = targets != IGNORE
    groups = sampled.group_of[targets[real], None]
    stand_ins = sampled.drawn.expand(len(groups), -1).scatter(1, groups, targets[real, None])
    logits = F.linear(hidden[real], *inputs[1:]).gather(1, stand_ins)
    plain = F.cross_entropy(logits + sampled.size_of.log(), groups[:, 0], reduction="sum")
    for ours, expected in zip(torch.autograd.grad(loss, inputs), torch.autograd.grad(plain / 2, inputs), strict=True):
        assert (ours - expected).norm() <= tolerance * expected.norm()
    counted_once = sampled.size_of.log().expand(len(groups), -1).scatter(1, groups, 0)
    estimate = F.cross_entropy(logits + counted_once, groups[:, 0], reduction="sum")
    assert loss.item() == pytest.approx(estimate.item(), rel=tolerance)


def test_the_true_distribution_gets_no_gradient_on_average():
    """So training heads for the same model as with the whole softmax."""
    sampled = SampledSoftmax.of(np.array([900, 40, 30, 9, 8, 7, 1, 0]), 4, CPU)
    logits = torch.randn(8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    groups = np.split(sampled.members, sampled.sizes.cumsum()[:-1])
    assert len(set(sampled.sizes)) > 1

    def mean_gradient(truth):
        logits.grad = None
        for drawn, target in itertools.product(itertools.product(*groups), range(8)):
            sampled.drawn.copy_(torch.tensor(drawn))
            terms = torch.ones(1, 1), torch.zeros(8, 1), logits, torch.tensor([target]), truth[target]
            sampled.summed_loss(*terms, torch.float32, softmax_gradient).backward()
        return logits.grad.abs().max()

    assert mean_gradient(logits.detach().softmax(0)) < 1e-5 < 0.1 < mean_gradient(torch.full((8,), 1 / 8))
