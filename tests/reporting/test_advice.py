import pytest

from hvdlm.config import Config
from hvdlm.reporting.advice import advise, recommend
from hvdlm.reporting.meter import peak_flops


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


def test_the_doctors_advice():
    assert recommend(step=0.2, latency=0.001, exchange=0.01, ranks=2)["reduce_type"] == "grad"
    slow, slower = (recommend(step=0.2, latency=0.001, exchange=seconds, ranks=2) for seconds in (3, 30))
    assert slow["reduce_type"] == "param" and (slow["sync_step"], slower["sync_step"]) == (13, 126)
