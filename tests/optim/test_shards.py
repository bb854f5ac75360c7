from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvdlm.checkpoint.state import Placement
from hvdlm.config import ModelConfig, OptimConfig
from hvdlm.model.transformer import outline
from hvdlm.optim.flat import FlatParameters
from hvdlm.optim.optimizer import Optimizer, Scope
from hvdlm.optim.shards import plan_shards
from hvdlm.sync.buckets import bucket_size
from hvdlm.sync.choice import sharding_pays, update_cost

MUON = OptimConfig(name="muon")


def shards(ranks, layers, dim, vocab=1000, optim=MUON, smallest=None):
    flat = FlatParameters(outline(ModelConfig(layers=layers, dim=dim, ffn_dim=dim * 43 // 16, bias=dim < 99), vocab))
    cost = partial(update_cost, config=optim)
    return flat, plan_shards(flat.in_backward_order, ranks, cost, smallest or bucket_size(flat))


@given(st.integers(1, 12), st.integers(1, 3), st.sampled_from(["muon", "adamw"]), st.sampled_from([1, 999, 9999]))
def test_each_element_has_one_owner_and_muons_matrices_stay_whole(ranks, layers, name, smallest):
    config = OptimConfig(name=name)
    flat, buckets = shards(ranks, layers, 24, 101, config, smallest)
    owners, expected = torch.zeros(2, len(flat.weights))
    for piece in flat.pieces:
        piece.of(expected).add_(1)
    for piece in (piece for bucket in buckets for pieces in bucket.owned for piece in pieces):
        piece.of(owners).add_(1)
        assert piece.size and piece.start % 64 == 0 and (not update_cost(piece, config) or piece in flat.pieces)
    assert torch.equal(owners, expected)
    assert [weight for bucket in buckets for weight in bucket.weights] == flat.in_backward_order


@pytest.mark.parametrize("name", ["muon", "adamw"])
@pytest.mark.parametrize(
    ("ranks", "layers", "dim", "vocab"),
    [(2, 4, 512, 1000), (4, 4, 512, 1000), (8, 24, 1024, 10_025), (4, 96, 512, 200_002)],
)
def test_work_and_state_are_even(name, ranks, layers, dim, vocab):
    config = OptimConfig(name=name)
    flat, buckets = shards(ranks, layers, dim, vocab, config)

    def state_bytes(stages):
        return sum(
            held.tensor.nbytes for held in Optimizer(flat, config, Scope(stages, Placement.SHARDED)).state.entries
        )

    all_work = sum(update_cost(piece, config) for piece in flat.pieces)
    for rank in range(ranks):
        mine = [bucket.owned[rank] for bucket in buckets]
        assert sum(update_cost(piece, config) for stage in mine for piece in stage) <= 1.1 * all_work / ranks
        assert state_bytes(mine) <= 1.2 * state_bytes([flat.pieces]) / ranks
    assert ranks * sum(bucket.width for bucket in buckets) <= 1.1 * len(flat.weights)


@pytest.mark.parametrize(
    ("ranks", "layers", "dim", "name", "device", "pays"),
    [
        (2, 4, 128, "muon", "cpu", False),
        (2, 4, 512, "muon", "cpu", True),
        (2, 4, 512, "muon", "cuda", False),
        (2, 4, 512, "adamw", "cpu", False),
        (64, 4, 512, "muon", "cpu", False),  # most of each message would be padding
        (8, 24, 1024, "muon", "cuda", True),
        (8, 24, 1024, "adamw", "cuda", True),
        (8, 24, 1024, "sgd", "cuda", False),
    ],
)
def test_where_sharding_pays(ranks, layers, dim, name, device, pays):
    config = OptimConfig(name=name)
    assert sharding_pays(shards(ranks, layers, dim, optim=config)[1], config, device) == pays
