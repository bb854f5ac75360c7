import pytest

from hvdlm.cluster.gpus import has_kernels

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("built_for", "capability", "expected"),
    [
        (CUDA_13, (7, 0), False),
        (CUDA_13, (6, 1), False),
        (CUDA_13, (7, 5), True),
        (CUDA_13, (8, 9), True),
        (CUDA_13, (13, 0), False),
        (["sm_60", "sm_90a"], (6, 1), True),
        (["sm_60", "sm_90a"], (12, 0), False),
        (["sm_90", "compute_90"], (12, 0), True),
    ],
)
def test_which_cards_a_torch_has_kernels_for(built_for, capability, expected):
    assert has_kernels(built_for, capability) == expected
