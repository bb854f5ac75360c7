"""The branches that only a GPU takes, on the fake ones of card.py. Each test's body runs in a process of its own."""

import sys
from pathlib import Path

import pytest
import torch

import hvdlm
from hvdlm.checkpoint import store
from hvdlm.config import overrides
from hvdlm.config.layering import resolve
from hvdlm.model.transformer import Transformer
from hvdlm.optim.optimizer import Optimizer
from hvdlm.optim.parameters import FlatParameters
from hvdlm.runs import transfer
from hvdlm.scoring.adapters.icefall import IcefallLM
from hvdlm.sync.base import Share
from hvdlm.sync.factory import make_sync
from hvdlm.training import backprop
from tests.fake_cuda.card import H100, T4, V100
from tests.fake_cuda.driver import Nccl, fake_cuda
from tests.fake_cuda.jobs import SHAPE, command, train_without_waiting, watching_steps
from tests.ranks import on_ranks
from tests.support import records, shell
from tests.sync.toy import exchange_and_update

pytestmark = pytest.mark.slow


def train_evaluate_save_and_resume(card, words, dtype, flex):
    words = [*words, *SHAPE, "run_dir=run", "data.epoch_split=12"]
    train_without_waiting(card, [*words, "train.stop_after_steps=4"], flex)
    assert len(card.graphs) == (2 if flex else 3), "a block or its halves, and the loss"
    assert (dtype, False) in card.products
    assert "dev_ppl" in records("run")[0]
    train_without_waiting(card, ["run_dir=run", "train.stop_after_steps=7", "train.compile=false"], flex=False)
    assert store.newest(Path("run")).step == 7


@pytest.mark.parametrize(
    ("model", "words", "dtype", "flex"),
    [
        (H100, ["train.micro_batch_tokens=128", "model.kv_heads=1", "optim.average=0.2"], torch.bfloat16, True),
        (T4, ["optim.name=adamw", "train.activation_checkpointing=true"], torch.float16, False),
    ],
    ids=["H100", "T4"],
)
def test_a_step_compiles_nothing_and_waits_only_for_the_one_before(on, data, model, words, dtype, flex):
    result = on(model, train_evaluate_save_and_resume, [*data.words, *words], dtype, flex)
    assert "warning" not in result.err and str(dtype).removeprefix("torch.") in result.err


def learn_from_teachers(card, words):
    train_without_waiting(card, [*words, *SHAPE, "run_dir=run", "train.stop_after_steps=4"], flex=True)


def test_a_table_and_teachers_make_no_step_wait(on, data, run):
    words = [*data.words, "model.family=plus", f"train.teacher={run}"]
    assert "warning" not in on(H100, learn_from_teachers, words).err


def train_to_a_budget(card, words):
    with watching_steps(card) as steps:
        assert command("train", *words, "train.budget_minutes=10", "run_dir=run", "train.stop_after_steps=2") == 0
    assert len(card.graphs) == 2, "only the run compiles, and not its timing"
    assert len(steps) == 2 and "synchronize" in [wait.split()[0] for wait in card.waits]


def test_a_budget_is_timed_on_the_card(on, data):
    on(H100, train_to_a_budget, [*data.words, *SHAPE])


def exchange_without_waiting(card, comm, words):
    """One step's. Returns the optimizer, and the collectives that NCCL was asked for."""
    config = resolve(overrides.from_words(words)).config
    with torch.device("cuda", 0):
        flat = FlatParameters(Transformer(config.model, 99))
    sync = make_sync(config, comm, flat, set)
    optimizer = Optimizer(flat, config.optim, sync.scope, muon_dtype=torch.bfloat16)
    comm.engine, comm.direct, real = Nccl(comm.size, card), True, comm.engine
    card.waits.clear()
    sync.before_step(share := Share(1, 0, 0, 9))
    exchange_and_update(sync, optimizer, share, 0.1)
    calls, comm.engine, comm.direct = comm.engine.calls, real, False
    assert not card.waits
    return optimizer, calls


def sharded(comm, guard, words):
    with fake_cuda(H100, guard) as card:
        optimizer, calls = exchange_without_waiting(card, comm, words)
        whole = transfer.collect(comm, optimizer.state, keep=True)
    assert calls == ["exchange" if "sync.grad_bits=16" in words else "scatter_sum", "sum", "gather"]
    assert whole["momentum/blocks.0.up.weight"].device.type == "cpu"


@pytest.mark.parametrize("bits", [32, 16])
def test_a_sharded_step_stays_on_the_card_and_a_checkpoint_is_joined_on_the_host(guard, data, bits):
    on_ranks(2, sharded, str(guard), [*data.words, "sync.shard_optimizer=true", f"sync.grad_bits={bits}"])


def in_few_bits(comm, guard, words):
    with fake_cuda(H100, guard) as card:
        _, calls = exchange_without_waiting(card, comm, words)
    assert calls == ["exchange", "gather", "sum"]


def test_gradients_are_rounded_on_the_card(guard, data):
    on_ranks(3, in_few_bits, str(guard), [*data.words, "sync.grad_bits=1"])


def generate_code(card, words):
    from tests.fake_cuda import inductor  # slow to import, and the fork server has it

    sources = []
    backprop.flex_serves = lambda *arguments, **options: False  # its kernels need Triton, and kernels.py has them
    card.compiler = lambda graph, inputs: sources.append(inductor.generate(graph, inputs))
    assert command("train", *words, "model.dim=64", "optim.name=adamw", "train.stop_after_steps=1") == 0
    assert [len(passes) for passes in sources] == [2, 2, 1]  # the loss has its gradient in the forward pass
    assert all(inductor.kernels(source) for passes in sources for source in passes)
    (before_attention, _), _, _ = sources
    assert inductor.passes_over_queries_and_keys(before_attention) == 1


def test_qk_norm_and_rotary_are_one_triton_kernel(on, data):
    assert "warning" not in on(H100, generate_code, data.words).err


def score(card, run, text):
    expected = {"fp32": (torch.float32, False), "tf32": (torch.float32, True), "bf16": (torch.bfloat16, False)}
    if card.model.capability < (8, 0):
        del expected["bf16"]
        assert command("ppl", run, text, "--precision", "bf16") == 2
    for precision, products in expected.items():
        card.products.clear()
        lm = hvdlm.load(run) if precision == "fp32" else hvdlm.load(run, precision=precision)
        assert len(lm.score(["the value", "the value of a name", "the value of the name"])) == 3
        _, states = lm.step([lm.start()], [lm.bos_id])
        log_probs, _ = lm.step([*states, lm.start()], [5, lm.bos_id])
        assert log_probs.device == lm.device == torch.device("cuda", 0) and log_probs.dtype == torch.float32
        assert command("ppl", run, text, "--precision", precision) == 0
        assert products in card.products and all(tf32 == products[1] for _, tf32 in card.products)
        assert precision == "bf16" or card.products == {products}
    assert not torch.backends.cuda.matmul.allow_tf32
    lm.generate(["the value"], max_tokens=2, seed=0)
    adapter = IcefallLM(lm, lm.pieces, 0.3).to("cuda").eval()
    assert adapter.score_token(torch.tensor([[1, 5]]), torch.tensor([2]))[0].device.type == "cpu"


@pytest.mark.parametrize("model", [H100, T4], ids=["H100", "T4"])
def test_scoring_in_each_precision(on, run, data, model):
    on(model, score, run, data.dev)


def refuse(card, words, run, text):
    assert command("train", *words) == command("ppl", run, text) == command("score", run, text) == 2
    torch.cuda.is_available = torch.cuda.get_device_properties = torch.cuda.set_device = None  # must not be called
    assert command("ppl", run, text, "--device", "cpu") == command("score", run, text, "--device", "cpu") == 0
    assert not card.ops


def test_a_card_without_kernels_is_refused_and_the_cpu_still_serves(on, run, data):
    result = on(V100, refuse, data.words, run, data.dev_text)
    assert result.err.count("no kernels for the Tesla V100") == result.err.count("CUDA 12.6") == 3


def test_two_horovod_ranks_share_one_card(guard, data):
    words = [*data.words, "train.compile=false", "train.stop_after_steps=2"]
    result = shell("horovodrun", "-np", 2, sys.executable, "-m", "tests.fake_cuda", guard, *words).ok()
    assert "share a GPU" in result.err and "bfloat16" in result.err
    assert store.newest(Path("runs/demo")).step == 2
