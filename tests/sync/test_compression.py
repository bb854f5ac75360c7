import pytest
import torch

from hvdlm.sync.compression import Quantizer


@pytest.mark.parametrize(("bits", "error"), [(1, 0.65), (2, 0.37), (4, 0.12), (8, 0.012)])
def test_quantised_changes_lose_nothing_in_the_long_run(bits, error):
    changes = torch.randn(50, 5000, generator=torch.Generator().manual_seed(0))
    quantizer = Quantizer(bits, changes[0])
    messages = torch.stack([quantizer.encode(change) for change in changes])
    assert messages.shape[1] == 5120 * bits // 8 + 40
    assert (quantizer.total(messages[:1]) - changes[0]).norm() < error * changes[0].norm()
    assert (quantizer.total(messages) - changes.sum(0)).norm() < 0.4 * error * changes.sum(0).norm()
