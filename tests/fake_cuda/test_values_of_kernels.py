"""Kernels that only some jobs take, on a card with values."""

import numpy as np
import pytest
import torch

from hvdlm.common.lengths import positions_of
from hvdlm.config.schema import ModelConfig
from hvdlm.model.kernels.flex import BLOCK, SMALL_BLOCK, Flex, check
from hvdlm.optim.muon import look_ahead
from hvdlm.training import compiled_update

pytestmark = pytest.mark.slow

CARD = torch.device("cuda", 0)


def attend_in_blocks(card, block):
    """The longest sequence has blocks that need no mask. An H100's own tiles for these heads have 128 rows."""
    lengths, shape = np.array([9, 1, 70, 310, 5]), ModelConfig(dim=128, heads=2, kv_heads=1)
    flex = Flex.of(torch.from_numpy(positions_of(lengths)).to(CARD), block)
    check(flex, lengths, shape, CARD, torch.bfloat16)
    assert all(f"SPARSE_KV_BLOCK_SIZE : tl.constexpr = {block}" in source for source in card.sources)
    assert flex.mask.full_kv_num_blocks.cpu().any()


@pytest.mark.parametrize("block", [SMALL_BLOCK, BLOCK])
def test_flex_attention_equals_the_plain_one_in_blocks_of_each_size(with_values, block):
    with_values("H100", attend_in_blocks, block)


@torch.no_grad()
def look_ahead_in_one_kernel(card):
    compiled = compiled_update.compiled_look_ahead(0.9, CARD)
    assert compiled is not look_ahead
    expected = [*torch.randn(2, 3, 700).flatten(1).unbind(), torch.tensor(2.0), torch.tensor(True)]
    found = [tensor.to(CARD) for tensor in expected]
    card.launches.clear()
    compiled(*found, 0.9)
    assert len(card.launches) == len(card.graphs) == 1, "another size of stack takes the same kernel"
    look_ahead(*expected, 0.9)
    torch.testing.assert_close([tensor.cpu() for tensor in found], expected)


def test_muons_compiled_momentum_is_one_kernel_with_the_eager_values(with_values):
    with_values("H100", look_ahead_in_one_kernel)
