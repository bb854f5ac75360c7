import shutil
from pathlib import Path

import pytest
import torch

from hvdlm.checkpoint import store
from tests.support import ROOT, horovodrun, records, same_weights, tensors, train

SHARDED = "sync.shard_optimizer=true"


def same_perplexity(first, second, tolerance=2e-4):
    assert records(first)[-1]["dev_ppl"] == pytest.approx(records(second)[-1]["dev_ppl"], tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "sizes"),
    [(["optim.name=muon"], [2, 5]), (["optim.name=adamw"], [3]), (["optim.name=sgd", "optim.momentum=0.5"], [2])],
    ids=["muon", "adamw", "sgd"],
)
def test_any_number_of_shards_gives_one_ranks_model_and_checkpoint(data, optimizer, sizes):
    """With 5 there are more ranks than matrices."""
    words = [*data.words, *optimizer, "optim.lr=0.003", "optim.clip=0.3", SHARDED]
    train(1, *words, "run_dir=one")
    for size in sizes:
        assert "is sharded" in train(size, *words, f"run_dir=n{size}").err
        same_perplexity("one", f"n{size}")
        same_weights("one", f"n{size}", 2e-4)
        states = (tensors(run, "training.safetensors") for run in ("one", f"n{size}"))
        torch.testing.assert_close(*states, atol=1e-5, rtol=1e-2)


@pytest.mark.slow
def test_under_horovod_with_several_buckets_and_a_rank_without_data(data, corpus_of):
    words = [*data.words, "model.dim=320", "model.layers=3", "model.ffn_dim=512", "train.epochs=2", "optim.lr=0.001"]
    words += [f"data.train={corpus_of(data.lines[:2])}"]
    train(1, *words, "run_dir=one")
    assert "is sharded" in horovodrun(3, *words, "run_dir=three").err  # by `auto`
    same_perplexity("one", "three")


@pytest.mark.slow
def test_a_run_stopped_on_4_sharded_ranks_ends_alike_on_3_and_on_1(data):
    train(1, *data.words, "run_dir=whole")
    train(4, *data.words, SHARDED, "run_dir=three", "train.stop_after_steps=9")
    for copy in ("one", "unsharded"):
        shutil.copytree("three", copy)
    assert "is sharded" in train(3, "run_dir=three").err
    train(1, "run_dir=one")
    assert "is whole" in train(2, "run_dir=unsharded", "sync.shard_optimizer=false").err
    for name in ("three", "one", "unsharded"):
        same_perplexity("whole", name)


@pytest.mark.slow
def test_a_sharded_resume_is_bit_identical(data):
    words = *data.words, SHARDED, "train.precision=fp16"
    train(2, *words, "run_dir=whole")
    train(2, *words, "run_dir=cut", "train.stop_after_steps=9")
    train(2, "run_dir=cut")
    same_weights("whole", "cut", 0)


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_16_bit_gradients(data, shard):
    train(1, *data.words, "run_dir=exact")
    train(2, *data.words, "sync.grad_bits=16", f"sync.shard_optimizer={shard}", "run_dir=narrow")
    same_perplexity("exact", "narrow", 0.002)


def test_a_run_from_before_sharding_stays_whole():
    shutil.copytree(ROOT / "tests/fixtures/format-1-1-1/grad", "run")
    assert store.newest(Path("run")).config.sync.shard_optimizer is False


def test_settings_that_param_ignores_are_named(data):
    words = "sync.reduce_type=param", "sync.sync_step=5", SHARDED, "sync.grad_bits=16", "train.stop_after_steps=1"
    assert "param ignores sync.shard_optimizer, sync.grad_bits;" in train(2, *data.words, *words).err
