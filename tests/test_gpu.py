"""Tests that need a GPU, and whose neighbours need extras. A bare GPU machine must be able to import this file."""

import numpy as np
import pytest
import torch

import hvdlm
from hvdlm.common.lengths import positions_of
from hvdlm.config.schema import ModelConfig
from hvdlm.model.kernels.attention import Grouped
from hvdlm.model.kernels.flex import Flex, check
from hvdlm.scoring.adapters.icefall import IcefallLM
from tests.speech.emissions import LETTERS, heard, plain_lines
from tests.support import records, train


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["grouped", "flex"])
def test_attention_on_a_gpu(kind):
    device, lengths = torch.device("cuda", 0), np.array([9, 1, 3000, 70, 150, *[23] * 50])
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    if kind == "flex" and dtype == torch.float16:
        pytest.skip("FlexAttention needs Ampere or later")
    positions = torch.from_numpy(positions_of(lengths)).to(device)
    attention = Flex.of(positions) if kind == "flex" else Grouped.plan(lengths, 99).moved(torch.Tensor.cuda)
    check(attention, lengths, ModelConfig(dim=512, heads=4, kv_heads=2), device, dtype)


@pytest.mark.cuda
def test_a_decoders_adapter_on_a_gpu_scores_as_on_the_cpu(run):
    scores = []
    for device in ("cuda", "cpu"):
        lm = hvdlm.load(run, device=device)
        adapter = IcefallLM(lm, lm.pieces, 0.3).to(device).eval()
        scores.append(adapter.score_token(torch.tensor([[1, 5]], device=device), torch.tensor([2]))[0].cpu())
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "extra",
    [
        ["sync.shard_optimizer=true", "train.compile=true"],
        ["train.precision=fp16", "sync.grad_bits=16"],
        ["sync.reduce_type=param", "sync.sync_step=50", "sync.compress_bits=4"],
    ],
    ids=["sharded", "fp16", "param"],
)
def test_a_gpu_trains_and_resumes_like_the_cpu(data, extra, monkeypatch):
    words = [*data.words, "model.dim=32", "train.compile=false", *extra]
    result = train(2, *words, "run_dir=gpu", "train.stop_after_steps=9")
    assert "cuda:0" in result.err and "does not work" not in result.err
    train(1, "run_dir=gpu", "train.compile=false")
    assert hvdlm.load("gpu").device == torch.device("cuda", 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    train(2, *words, "train.compile=false", "run_dir=cpu", "train.stop_after_steps=9")
    train(1, "run_dir=cpu")
    assert records("gpu")[0]["dev_ppl"] == pytest.approx(records("cpu")[0]["dev_ppl"], 0.03)


@pytest.mark.cuda
def test_a_mixture_on_a_gpu_scores_and_decodes_as_on_the_cpu(mixture, data):
    lines = plain_lines(data.dev_text)[:8]
    emissions = [torch.from_numpy(heard(line, noise=2)).cuda() for line in lines]
    on_gpu, on_cpu = (hvdlm.load(mixture, device) for device in ("cuda", "cpu"))
    assert on_gpu.score(lines) == pytest.approx(on_cpu.score(lines), abs=1e-2)
    found, expected = (lm.step([lm.start(lines)], [lm.bos_id])[0] for lm in (on_gpu, on_cpu))
    torch.testing.assert_close(found, expected.cuda(), atol=1e-3, rtol=0)
    found, expected = (hvdlm.CtcDecoder(lm, LETTERS, lm_weight=0.5).decode(emissions) for lm in (on_gpu, on_cpu))
    assert found == expected
