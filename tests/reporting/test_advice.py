import pytest

from hvdlm.config import overrides
from hvdlm.config.schema import Config
from hvdlm.config.sizing.syncing import Link
from hvdlm.planning.diagnosis import recommend
from hvdlm.reporting.meter import peak_flops
from hvdlm.reporting.progress import advise


def test_advice_on_waiting():
    assert "reduce_type=param" in advise({"wait_share": 0.7, "data_share": 0}, Config())
    assert advise({"wait_share": 0.1, "data_share": 0.1}, Config()) is None


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H200 NVL", 835e12),
        ("NVIDIA GH200 480GB", 989e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("Tesla V100-SXM2-32GB", 125e12),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("cpu", None),
    ],
)
def test_known_gpus(name, peak):
    assert peak_flops(f"cuda:0 {name}") == peak


@pytest.mark.parametrize(
    ("mbit", "expected"),
    [
        (10_000, {"reduce_type": "grad", "grad_bits": 32, "expected_extra_ppl_percent": 0}),
        (500, {"reduce_type": "grad", "grad_bits": 16}),
        (60, {"reduce_type": "grad", "grad_bits": 2}),
        (1, {"reduce_type": "param", "compress_bits": 4}),
    ],
)
def test_the_doctor_gives_up_exactness_step_by_step(mbit, expected):
    found = recommend(Link(0.001, mbit * 1e6 / 8, ranks=4), weights=500_000, step_seconds=0.1)
    assert expected.items() <= found.items()
    sync = overrides.build(overrides.from_words(found["advice"].split())).sync
    assert (sync.reduce_type, sync.grad_bits) == (found["reduce_type"], found["grad_bits"])
