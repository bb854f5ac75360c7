"""Whole jobs on a card with values, against float32 on the CPU. Compiling is slow, so a job has several features."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from hvdlm.cluster import engines
from hvdlm.common.outputs import Output
from hvdlm.data.dumping import dump
from hvdlm.planning import timing
from hvdlm.text.formats import TextFormat
from tests.fake_cuda.jobs import command
from tests.faults import decisions, own_block
from tests.support import records, tensors, total, train

pytestmark = pytest.mark.slow

#: About six steps, with the whole schedule of the rate. FlexAttention needs heads of 16 channels.
SHORT = ["train.epochs=0.15", "optim.average=null"]
SHAPE = ["model.dim=32", "model.heads=2", "model.ffn_dim=40"]
ON_THE_CPU = ["train.precision=fp32", "train.compile=false"]
FAST_PATHS = ["inside whole compiled blocks", "A CUDA graph is used"]


@pytest.fixture
def documents(data):
    lines = data.train_text.read_text().splitlines(True)
    Path("documents").write_text("".join("\n" * (index % 7 == 0) + line for index, line in enumerate(lines)))
    dump(["documents"], Output(Path("documents.h5")), data.corpus.tokenizer, TextFormat())
    return ["data.train=documents.h5", "data.context=96"]


def weights_of(run_dir):
    """The vectors count as one, since Adam makes whole steps of the rounding in a short one's smallest gradients."""
    weights = tensors(run_dir)
    vectors = [weights.pop(name) for name in sorted(weights) if weights[name].dim() == 1]
    return {**weights, "vectors": torch.cat(vectors)} if vectors else weights


def require_the_result_of_the_cpu(words, tolerance, prepare=None, ranks=1):
    """Of the run in `card`. `tolerance` is for each weight's change, as a share of the norm of the CPU's change."""
    train(1, *words, *ON_THE_CPU, "run_dir=start", "optim.lr=1e-20", "train.stop_after_steps=1", prepare=prepare)
    train(ranks, *words, *ON_THE_CPU, "run_dir=cpu", prepare=prepare)
    start, expected, found = map(weights_of, ("start", "cpu", "card"))
    errors = {
        name: float((found[name] - weight).norm() / (weight - start[name]).norm()) for name, weight in expected.items()
    }
    assert errors.pop("vectors", 0) < 2 * tolerance
    assert all(error < tolerance for error in errors.values()), errors
    assert total("card", "tokens") == total("cpu", "tokens")
    for figure in ("train_loss", "dev_ppl"):
        assert records("card")[-1][figure] == pytest.approx(records("cpu")[-1][figure], rel=0.003)


def train_on(card, *jobs):
    for words in jobs:
        assert command("train", *words, "run_dir=card") == 0


def test_the_defaults_with_all_fast_paths_and_a_resume(with_values, data):
    words = [*data.words, *SHAPE, *SHORT]
    log = with_values("H100", train_on, [*words, "train.stop_after_steps=3"], ["train.stop_after_steps=null"]).err
    assert [log.count(path) for path in FAST_PATHS] == [2, 2] and "bfloat16" in log
    require_the_result_of_the_cpu(words, 0.2)


def test_a_graph_reads_each_steps_draw_and_is_recorded_again_for_the_whole_softmax(with_values, data):
    words = [*data.words, *SHAPE, *SHORT, "train.sampled_softmax=200", "train.bigram_start=true", "optim.name=adamw"]
    log = with_values("H100", train_on, [*words, "train.precision=fp16"]).err
    assert log.count("A CUDA graph is used") == 2 and "does not work" not in log
    require_the_result_of_the_cpu(words, 0.05)


def test_a_table_documents_and_a_teacher_in_graphs_in_fp16(with_values, data, documents, run):
    words = [*data.words, *SHAPE, *SHORT, *documents, "model.family=plus", f"train.teacher={run}", "optim.name=adamw"]
    log = with_values("H100", train_on, [*words, "train.precision=fp16"]).err
    assert all(path in log for path in FAST_PATHS)
    require_the_result_of_the_cpu(words, 0.05)


def test_adapters_in_several_passes_that_recompute(with_values, data, run):
    words = [*data.words[-3:], *SHORT, f"init_from={run}", "lora.rank=4", "lora.base_dtype=bf16"]
    words += ["train.batch_tokens=256", "train.micro_batch_tokens=128", "train.activation_checkpointing=true"]
    assert "inside whole compiled blocks" in with_values("H100", train_on, words).err
    require_the_result_of_the_cpu(words, 0.2)


def test_an_older_card_without_compiling(with_values, data):
    words = [*data.words, *SHAPE, *SHORT, "model.kv_heads=1", "model.bias=true"]
    assert "float16" in with_values("T4", train_on, [*words, "train.compile=false"]).err
    require_the_result_of_the_cpu(words, 0.05)


#: What the clock decides: the steps that are left after a step.
STEPS_LEFT = {0: 60, 2: 4}


def train_to_a_budget(card, words):
    timing._PROBE_ROWS["cuda"] = 128  # a CPU computes it, and may have to emulate bf16
    decisions(STEPS_LEFT)
    train_on(card, words)


def test_a_graph_follows_the_weight_decay_of_a_budget(with_values, data):
    words = [*data.words, *SHAPE, "optim.average=null", "train.budget_minutes=10"]
    words.remove("train.epochs=1")
    log = with_values("H100", train_to_a_budget, words).err
    assert log.count("A CUDA graph is used") > 1
    require_the_result_of_the_cpu(words, 0.2, prepare={0: ("decisions", STEPS_LEFT)})


def as_over_nccl(card):
    """Each rank has a card of its own, and its tensors go to the engine as they are. Gloo carries their shadows."""

    def on_shadows(collective):
        return lambda *arguments, **options: collective(*tree_map(card.on_host, arguments), **options)

    torch.cuda.get_device_properties().uuid = os.environ["RANK"]
    engines.TorchEngine.enable_gpu = lambda engine, device: True
    for name in ("all_reduce", "broadcast", "all_to_all_single"):
        setattr(dist, name, on_shadows(getattr(dist, name)))
    engines._all_gather = on_shadows(engines._all_gather)
    engines._reduce_scatter = on_shadows(engines._reduce_scatter)


def train_as_over_nccl(card, words):
    as_over_nccl(card)
    train_on(card, words)


def test_two_ranks_sum_between_two_graphs(with_values, data):
    words = [*data.words, *SHAPE, *SHORT, "optim.name=sgd", "optim.lr=0.3"]
    log = with_values("H100", train_as_over_nccl, words, ranks=2).err
    assert all(path in log for path in FAST_PATHS) and "share a GPU" not in log
    require_the_result_of_the_cpu(words, 0.05)


def test_two_ranks_shard_the_optimizer(with_values, data):
    words = [*data.words, *SHAPE, *SHORT]
    with_values("H100", train_as_over_nccl, [*words, "sync.shard_optimizer=true", "train.compile=false"], ranks=2)
    require_the_result_of_the_cpu(words, 0.2)


SYNCS = {
    "zero": "sync.shard_optimizer=true",
    "few bits": "sync.grad_bits=8",
    "param": "sync.reduce_type=param sync.period_growth=null sync.sync_step=2 sync.overlap_steps=1",
}


def train_with_each_sync(card, words):
    """In one process, so that the jobs share their compiled code."""
    as_over_nccl(card)
    for name, sync in SYNCS.items():
        card.launches.clear()
        assert command("train", *words, *sync.split(), f"run_dir={name}/card") == 0
        assert card.launches.count("replay") > 15, name


def test_graphs_of_several_passes_with_zero_few_bits_and_param(with_values, data, monkeypatch):
    words = [*data.words, *SHAPE, *SHORT, "optim.name=sgd", "optim.lr=0.3", "train.micro_batch_tokens=64"]
    log = with_values("H100", train_with_each_sync, words, ranks=2).err
    assert log.count("A CUDA graph is used") == len(SYNCS)
    for folder, sync in [(Path(name).absolute(), sync) for name, sync in SYNCS.items()]:
        monkeypatch.chdir(folder)
        require_the_result_of_the_cpu([*words, *sync.split()], 0.05, ranks=2)


def train_own_block_as_over_nccl(card, words):
    own_block()
    train_as_over_nccl(card, words)


def test_two_ranks_shard_the_weights_with_a_table_and_a_users_block(with_values, data):
    words = [*data.words, *SHAPE, *SHORT, "model.family=plus", "model.block=Gated", "optim.name=sgd", "optim.lr=0.3"]
    sharded = [*words, "sync.shard_weights=true", "train.compile=false"]
    log = with_values("H100", train_own_block_as_over_nccl, sharded, ranks=2).err
    assert "the weights and the optimizer are sharded" in log
    require_the_result_of_the_cpu(words, 0.2, prepare={0: ["own_block"]})
