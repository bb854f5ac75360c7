from unittest.mock import Mock

import numpy as np
import pytest
import torch

from hvdlm.config.schema import ModelConfig, TrainConfig
from hvdlm.data.batches import Batch, divide, fill
from hvdlm.data.order import WINDOW
from hvdlm.model.kernels import linear
from hvdlm.model.kernels.attention import PrefixTree
from hvdlm.model.kernels.loss import summed_loss
from hvdlm.model.layers import CastWeights
from hvdlm.model.transformer import Block, new_model
from hvdlm.optim.parameters import FlatParameters
from hvdlm.scoring.inference import token_log_probs, window_start
from hvdlm.training.backprop import Backprop, static_size
from hvdlm.training.mixed_precision import Precision
from tests.model import reference

EAGER, COMPILED = Precision(torch.float32, compile=False), Precision(torch.float32, compile=True)
SHAPES = {
    "llama": {"qk_norm": False},
    "plus": {"family": "plus", "dim": 8},
    "qwen, tied": {"qk_norm": True, "tie_embeddings": True},
    "grouped heads": {"heads": 4, "kv_heads": 2, "head_dim": 16, "rope_theta": 500, "norm_eps": 0.01},
    "2019": {
        "norm": "layer",
        "position": "sinusoidal",
        "activation": "relu",
        "bias": True,
        "embed_dim": 8,
        "qk_norm": False,
    },
}


def make(device="cpu", vocab=2101, max_len=128, **shape):
    model = new_model(
        ModelConfig(**{"layers": 2, "dim": 32, "heads": 2, "ffn_dim": 40, "max_len": max_len, **shape}), vocab, 0
    )
    flat = FlatParameters(model.to(device))
    flat.weights += 0.1 * torch.randn(len(flat.weights), generator=torch.Generator().manual_seed(1)).to(device)
    return model, flat


def batch_of(lengths, seed=0, vocab=2101):
    inputs, targets = np.random.default_rng(seed).integers(0, vocab, (2, sum(lengths)))
    return Batch(inputs, targets, np.array(lengths), len(lengths))


def assert_matches_plain(model, flat, backprop, batch, tolerance):
    flat.grads.zero_()
    loss = backprop(backprop.pack(batch), torch.tensor(0.5, device=model.device))
    grads, expected = flat.grads.clone(), 0
    flat.grads.zero_()
    cuts = batch.lengths.cumsum()[:-1]
    for inputs, targets in zip(np.split(batch.inputs, cuts), np.split(batch.targets, cuts), strict=True):
        expected = expected - reference.log_probs(model, inputs)[range(len(inputs)), targets].sum()
    (0.5 * expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    for name, fast in flat.views(grads).items():
        plain = flat.named[name].grad
        assert (fast - plain).norm() <= 10 * tolerance * plain.norm(), name


LENGTHS = [100, 3, 70, 1, 64, 40, 9, 9]  # several attention groups, and two chunks of the loss


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("recompute", [False, True])
def test_the_packed_model_equals_the_plain_one(shape, recompute):
    model, flat = make(**SHAPES[shape])
    backprop = Backprop(model, TrainConfig(activation_checkpointing=recompute), EAGER)
    assert_matches_plain(model, flat, backprop, batch_of(LENGTHS), 1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("recompute", [False, True])
def test_products_by_onednn_equal_the_plain_ones(shape, recompute, monkeypatch):
    monkeypatch.setattr(linear, "ONEDNN", True)  # whatever the CPU
    monkeypatch.setattr(linear._OneDnnLinear, "apply", used := Mock(wraps=linear._OneDnnLinear.apply))
    model, flat = make(vocab=900, **SHAPES[shape])
    backprop = Backprop(model, TrainConfig(activation_checkpointing=recompute), EAGER)
    assert_matches_plain(model, flat, backprop, batch_of([*LENGTHS, *LENGTHS, 5], vocab=900), 1e-5)
    assert {len(call.args[0]) for call in used.call_args_list} == {608, 576}  # 597 tokens, and a chunk of the loss


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 5e-3)])
@pytest.mark.parametrize("shape", ["llama", "2019"])
def test_16_bits_with_a_padded_vocabulary(dtype, tolerance, shape):
    model, flat = make(**SHAPES[shape])
    assert_matches_plain(
        model, flat, Backprop(model, TrainConfig(), Precision(dtype, compile=False)), batch_of([70, 30, 7]), tolerance
    )


@pytest.mark.parametrize("shape", ["llama", "2019"])
def test_weights_that_are_cast_once_serve_training_until_they_are_cast_again(shape):
    model, flat = make(**SHAPES[shape])
    backprop, batch = Backprop(model, TrainConfig(), Precision(torch.bfloat16, compile=False)), batch_of([70, 30, 7])
    CastWeights(model).keep(torch.bfloat16)
    assert_matches_plain(model, flat, backprop, batch, 1e-2)
    flat.weights *= 0.5
    with pytest.raises(AssertionError):
        assert_matches_plain(model, flat, backprop, batch, 1e-2)
    assert_matches_plain(model.eval(), flat, backprop, batch, 1e-2)
    backprop.begin_step()
    assert_matches_plain(model.train(), flat, backprop, batch, 1e-2)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("batch_tokens", "max_len"), [(1, 128), (150, 128), (4096, 128), (4096, 50)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_scoring_shared_prefixes_equals_the_plain_model(shape, batch_tokens, max_len, device, monkeypatch):
    model, random = make(device, max_len=max_len, **SHAPES[shape])[0].eval(), np.random.default_rng(batch_tokens)
    monkeypatch.setattr(linear, "ONEDNN", True)  # with passes padded for it, whatever the CPU
    monkeypatch.setattr(linear, "_FEWEST_ROWS", 100)
    monkeypatch.setattr(PrefixTree, "plan", planned := Mock(wraps=PrefixTree.plan))
    sentences = [random.integers(2, 2101, 100)]
    for _ in range(24):  # each forks from an earlier one, and may only repeat or shorten it
        parent = sentences[random.integers(len(sentences))]
        stem = parent[: random.integers(len(parent) // 2, len(parent) + 1)]
        sentences.append(np.concatenate([stem, random.integers(2, 2101, random.choice([0, 1, 40]))])[:127])
    sentences = [np.append(sentence, 1) for sentence in sentences]
    tokens, lengths = np.concatenate(sentences).astype(np.int32), np.array([len(s) for s in sentences])
    plain = []
    for sentence in sentences:
        inputs, starts = np.append(0, sentence[:-1]), [window_start(i, max_len) for i in range(len(sentence))]
        windows = {start: reference.log_probs(model, inputs[start : start + max_len]) for start in set(starts)}
        plain += [windows[start][i - start, sentence[i]].item() for i, start in enumerate(starts)]
    assert token_log_probs(model, tokens, lengths, 0, batch_tokens) == pytest.approx(plain, abs=1e-4)
    assert planned.called == (batch_tokens > 1)
    with torch.autocast(device, torch.bfloat16):
        assert token_log_probs(model, tokens, lengths, 0, batch_tokens) == pytest.approx(plain, abs=0.1)


@pytest.mark.slow
def test_compiled_once_for_fifty_length_patterns():
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    model, flat = make()
    names = list(model.state_dict())
    backprop = Backprop(model, TrainConfig(batch_tokens=320), COMPILED)
    backprop.speed_up()
    compiled, random = counters["stats"]["unique_graphs"], np.random.default_rng(0)
    assert backprop.capacity == 320 and 3 <= compiled <= 6
    for seed in range(50):
        backprop(backprop.pack(batch_of(random.integers(1, 40, 4 + seed % 14).tolist(), seed)), torch.tensor(0.5))
    assert len(backprop.pack(batch_of(LENGTHS))) == 320
    assert_matches_plain(model, flat, backprop, batch_of(LENGTHS), 1e-5)
    assert counters["stats"]["unique_graphs"] == compiled and list(model.state_dict()) == names


def test_what_does_not_work_falls_back_and_says_so(caplog):
    from torch._inductor import config

    torch.compiler.reset()
    model, flat = make(qk_norm=False)
    with config.patch({"cpp.cxx": ("/no/compiler",), "force_disable_caches": True}):
        backprop = Backprop(model, TrainConfig(), COMPILED)
        backprop.speed_up()
    assert "Compilation does not work here" in caplog.text
    assert backprop.capacity is None and not flat.grads.any()
    assert_matches_plain(model, flat, backprop, batch_of(LENGTHS), 1e-5)


def test_compiled_code_with_a_wrong_derivative_is_not_used_even_for_a_new_model(caplog, monkeypatch):
    def with_a_wrong_gradient(function, dynamic):
        def run(*arguments):
            results = function(*arguments)
            if function is Block.before_attention:
                results[0].register_hook(lambda grad: 9 * grad)
            return results

        return run

    monkeypatch.setattr(torch, "compile", with_a_wrong_gradient)
    model = new_model(ModelConfig(layers=2, dim=32, heads=2, ffn_dim=40), 100, 0)
    before = FlatParameters(model).weights
    copy, backprop = before.clone(), Backprop(model, TrainConfig(batch_tokens=200), COMPILED)
    backprop.speed_up()
    assert "its gradients differ" in caplog.text and not backprop.compiled and torch.equal(before, copy)


@pytest.mark.parametrize("name", ["attention_norm", "q_norm", "ffn_norm", "qkv", "down"])
@pytest.mark.parametrize(("factor", "is_taken"), [(0.8, False), (1.15, False), (0.97, True)])
def test_the_gradient_of_each_weight_of_a_block_is_checked_closely(name, factor, is_taken, monkeypatch):
    model = new_model(ModelConfig(layers=2, dim=32, heads=2, ffn_dim=40), 100, 0)
    FlatParameters(model)
    backprop = Backprop(model, TrainConfig(batch_tokens=200), COMPILED)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model.blocks[0].get_submodule(name).weight.register_hook(lambda grad: grad * (factor if backprop.compiled else 1))
    backprop.speed_up()
    assert backprop.compiled == is_taken


@pytest.mark.parametrize(
    ("batch", "share", "cap", "size"),
    [
        (2048, 1, None, 2048),
        (2048, 0.25, None, 520),
        (8192, 1, 8192, 8192),
        (10000, 1, 8192, 5008),
        (100, 1, 7, 7),
        (32768, 1, 16384, 16392),
        (65536, 0.5, 16384, 16392),
    ],
)
def test_the_static_size(batch, share, cap, size):
    assert static_size(batch, share, cap) == size


@pytest.mark.parametrize(("batch", "ranks", "cap"), [(8192, 1, 2048), (8192, 4, 1024), (8192, 2, 4096)])
def test_no_step_leaves_a_small_pass_over(batch, ranks, cap):
    size, random = static_size(batch, 1 / ranks, cap), np.random.default_rng(0)
    for _ in range(30):
        lengths = 2 + random.gamma(2.0, 10.5, batch).astype(np.int64)
        windows = np.zeros(np.searchsorted(lengths.cumsum(), batch, side="right"), WINDOW)
        windows["length"] = lengths[: len(windows)]
        owners = divide(windows["length"], [1.0] * ranks)
        passes = [part for rank in range(ranks) for part in fill(windows[owners == rank], size)]
        assert all(size / 2 < part["length"].sum() <= size <= cap + 8 for part in passes)
        assert len(passes) == max(ranks, batch // cap)


def test_the_whole_logits_matrix_never_exists():
    for device, tokens in [("meta", 8192), ("cpu", 600)]:  # the meta device takes a GPU's chunks, without the work
        hidden = torch.ones(tokens, 2, requires_grad=True, device=device)
        weight = torch.zeros(200_002, 2, requires_grad=True, device=device)
        with reference.Largest() as largest:
            loss = summed_loss(hidden, weight, None, torch.arange(tokens, device=device), torch.tensor(1.0))
            loss.backward()
        assert largest.size <= min(8192 / 12, tokens / 2) * 200_002
    assert loss.item() == pytest.approx(600 * np.log(200_002), rel=1e-4)
    assert weight.grad[[0, -1], 0].tolist() == pytest.approx([600 / 200_002 - 1, 600 / 200_002], rel=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "compiled"),
    [("grouped heads", False), ("2019", False), ("grouped heads", True)],
    ids=["eager", "eager-2019", "compiled"],
)
def test_cuda_paths_equal_the_plain_one_and_never_wait(shape, compiled, caplog):
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    model, flat = make("cuda", **SHAPES[shape])
    backprop = Backprop(model, TrainConfig(batch_tokens=320, cuda_graphs=compiled), Precision(dtype, compiled))
    backprop.speed_up(1, np.array(LENGTHS))
    packed, scale = backprop.pack(batch_of(LENGTHS)), torch.ones((), device="cuda")
    assert "does not work" not in caplog.text and backprop.compiled == compiled, caplog.text
    # Rounding to bf16 opens and shuts some ReLUs, on a CPU too. So the 2019 shape is held closely in float32 instead.
    assert_matches_plain(model, flat, backprop, batch_of(LENGTHS), 2e-2 if shape == "2019" else 1e-2)
    assert_matches_plain(model, flat, Backprop(model, TrainConfig(), EAGER), batch_of(LENGTHS), 1e-5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        backprop(packed, scale)
    finally:
        torch.cuda.set_sync_debug_mode("default")
