import pytest

from hvdlm import overrides
from hvdlm.config import Config
from hvdlm.reporting.advice import advise, recommend
from hvdlm.reporting.meter import peak_flops
from tests.support import ROOT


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
    ("exchange", "expected"),
    [
        (0.01, {"reduce_type": "grad", "grad_bits": 32, "expected_extra_ppl_percent": 0}),
        (0.1, {"reduce_type": "grad", "grad_bits": 16}),
        (1, {"reduce_type": "grad", "grad_bits": 1, "expected_extra_ppl_percent": 3.5}),
        (2.5, {"reduce_type": "param", "sync_step": 4, "overlap_steps": 1}),
        (30, {"reduce_type": "param", "sync_step": 20, "overlap_steps": 10}),
    ],
)
def test_the_doctor_gives_up_exactness_step_by_step(exchange, expected):
    found = recommend(step=0.2, latency=0.001, exchange=exchange, ranks=4)
    assert expected.items() <= found.items()
    sync = overrides.build(overrides.from_words(found["advice"].split())).sync
    assert (sync.reduce_type, sync.grad_bits) == (found["reduce_type"], found["grad_bits"])


def test_its_first_choice_of_averaging_is_the_measured_recipe():
    advised = overrides.from_words(recommend(step=0.2, latency=0.001, exchange=2.5, ranks=4)["advice"].split())
    assert overrides.build(advised).sync == overrides.build(overrides.from_file(ROOT / "configs/slow-link.yaml")).sync
