"""Each fast path against the plain form beside it."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvdlm.config import ModelConfig
from hvdlm.model.kernels import rotary
from hvdlm.model.kernels.attention import Plain
from hvdlm.model.kernels.choice import works
from hvdlm.model.kernels.grouped import Grouped
from hvdlm.model.kernels.norm import plain_rms_norm, rms_norm
from hvdlm.model.kernels.swiglu import plain_swiglu, swiglu
from hvdlm.model.kernels.tiled import Tiled
from hvdlm.model.kernels.varlen import Varlen
from hvdlm.model.layers import rotations


def assert_same(fast, plain, *shapes):
    """In their results, with and without autograd, and in their gradients."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = plain(*inputs)
    with torch.no_grad():
        torch.testing.assert_close(fast(*(x.clone() for x in inputs)), expected)
    found, direction = fast(*inputs), torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (found, expected)))


@pytest.mark.parametrize("plan", [Grouped.plan, partial(Tiled.plan, dtype=torch.float32)], ids=["grouped", "tiled"])
@given(st.lists(st.sampled_from([1, 2, 23, 64, 127, 128, 129, 200]), min_size=1, max_size=12), st.integers(0, 99))
def test_attention(plan, lengths, slack):
    tokens = sum(lengths)
    fast = plan(np.array(lengths), slack).moved(torch.clone)
    assert_same(partial(fast, layer=0), partial(Plain(lengths), layer=0), (tokens, 2, 4), *[(tokens, 1, 4)] * 2)


def test_attention_in_bf16_on_a_cpu_rounds_only_its_result():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 40, 2, 16).bfloat16()
    attention = Plain([33, 7])
    with torch.autocast("cpu", torch.bfloat16):
        found = attention(q, k, v, 0)
    assert torch.equal(found, attention(q.float(), k.float(), v.float(), 0).bfloat16())


def test_short_sentences_share_tiles():
    assert Tiled.plan(np.full(50, 23), 0, torch.float32).owners.shape == (10, 128)


def test_an_attention_that_lets_sentences_see_each_other_fails_its_trial(caplog):
    trial = ModelConfig(), torch.device("cpu"), torch.float32
    assert works("tiled", partial(Tiled.plan, slack=0, dtype=torch.float32), *trial)
    assert not works("leaky", lambda lengths: Grouped.plan(lengths.sum(keepdims=True), 0), *trial)
    assert "leaky attention does not work" in caplog.text and "differ" in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["grouped", "tiled", "varlen"])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_attention_on_a_gpu(kind, kv_heads, caplog):
    device = torch.device("cuda", 0)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    if kind == "varlen" and not Varlen.serves(device, dtype, 64):
        pytest.skip("needs Ampere or later")
    plans = {"grouped": partial(Grouped.plan, slack=99), "tiled": partial(Tiled.plan, slack=99, dtype=dtype)}
    assert works(kind, plans.get(kind, Varlen.plan), ModelConfig(dim=256, kv_heads=kv_heads), device, dtype), (
        caplog.text
    )


@pytest.mark.parametrize("fast", [rotary.norm_and_rotate, rotary.in_one_pass])
def test_qk_norm_and_rotary(fast):
    rotation = rotations(torch.arange(9), 8, 100.0)
    assert_same(
        lambda x, weight: fast(x, weight, 0.01, rotation),
        lambda x, weight: rotary.plain_rotate(plain_rms_norm(x, weight, 0.01), rotation),
        (9, 3, 8),
        (8,),
    )


def test_the_norm():
    assert_same(partial(rms_norm, epsilon=0.01), partial(plain_rms_norm, epsilon=0.01), (9, 8), (8,))


def test_swiglu():
    assert_same(swiglu, plain_swiglu, (9, 8))
