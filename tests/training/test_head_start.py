"""Runs with a sampled softmax and with a bigram start."""

import shutil

import pytest

import hvdlm
from hvdlm.checkpoint import store
from hvdlm.config import overrides
from hvdlm.config.layering import resolve
from hvdlm.config.sizing.rules import CorpusSize
from tests.support import ROOT, SGD, records, same_weights, train, unigram_ppl

BOTH = ["train.sampled_softmax=128", "train.bigram_start=true"]
NOVELS = CorpusSize(tokens=14_878_728, sentences=689_638, distinct=14_750_272, vocab_size=8000)


def chosen(corpus, *words):
    train = resolve(overrides.from_words(words), corpus=corpus).config.train
    return train.softmax_ids(corpus.vocab_size), train.bigram_start


@pytest.mark.parametrize(
    ("corpus", "words", "expected"),
    [
        (NOVELS, "", (2048, True)),
        (NOVELS, "model.layers=14 model.dim=896", (8000, True)),
        (NOVELS, "train.sampled_softmax=0 train.bigram_start=false", (8000, False)),
        (NOVELS, "train.sampled_softmax=9000", (8000, True)),
        (NOVELS, "train.teacher=other model.tie_embeddings=true", (8000, False)),
        (CorpusSize(10**9, 10**7, 10**9, 200_000), "model.layers=2 model.dim=256", (8192, True)),
        (CorpusSize(50_000, 2000, 50_000, 2000), "", (2000, False)),
    ],
)
def test_they_are_chosen_where_they_pay(corpus, words, expected):
    assert chosen(corpus, *words.split()) == expected


def test_a_softmax_over_one_id_is_refused(cli, data):
    cli("train", *data.words, "train.sampled_softmax=1", "run_dir=run").refused("number of ids")


@pytest.mark.parametrize("change", ["init_from=first", "model.tie_embeddings=true", "train.teacher=first"])
def test_such_a_runs_config_is_a_template_for_runs_that_cannot_have_them(cli, data, change):
    cli("train", *data.words, *BOTH, "run_dir=first").ok()
    said = cli("train", "first/config.yaml", change, "run_dir=second").ok().err
    assert ("sampled ids" in said) == ("teacher" not in change)
    assert records("second")[-1]["dev_ppl"] < data.corpus.tokenizer.ids.size / 2


def test_the_loss_of_a_sampled_softmax_is_near_the_whole_one(cli, data):
    for ids in (0, 300):
        cli("train", *data.words, BOTH[1], f"train.sampled_softmax={ids}", "optim.lr=1e-9", f"run_dir={ids}").ok()
    (sampled,), (whole,) = records("300"), records("0")
    assert 1e-5 < abs(sampled["train_loss"] / whole["train_loss"] - 1) < 0.01


def test_a_sampled_run_ends_on_the_whole_softmax_and_its_perplexity_is_exact(cli, data):
    cli("train", *data.words, "train.epochs=3", "run_dir=whole").ok()
    said = cli("train", *data.words, "train.epochs=3", BOTH[0], "run_dir=sampled").ok().err
    assert "over 128 sampled ids" in said and said.count("the softmax is over all ids") == 1
    assert records("sampled")[-1]["dev_ppl"] == pytest.approx(records("whole")[-1]["dev_ppl"], rel=0.15)
    assert hvdlm.load("sampled").perplexity(data.dev).ppl == pytest.approx(
        min(r["dev_ppl"] for r in records("sampled"))
    )


def test_a_bigram_start_beats_unigrams_before_it_has_learnt_anything(cli, data):
    cli("train", *data.words, BOTH[1], "model.dim=64", "train.epochs=0.05", "optim.lr=1e-9", "run_dir=run").ok()
    assert records("run")[-1]["dev_ppl"] < 0.85 * unigram_ppl(data.train, data.dev)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["sync.shard_optimizer=true", "sync.shard_weights=true"])
def test_ranks_passes_and_resumes_do_not_change_the_result(data, sharding):
    words = [*data.words, *SGD, *BOTH, "model.bias=true"]
    train(1, *words, "run_dir=alone")
    train(3, *words, sharding, "train.micro_batch_tokens=50", "train.stop_after_steps=7", "run_dir=shared")
    train(2, "run_dir=shared")
    same_weights("alone", "shared", 1e-4)
    assert records("shared")[0]["train_loss"] == pytest.approx(records("alone")[0]["train_loss"], 1e-5)


def test_an_older_runs_own_config_resumes_it_without_either(cli):
    shutil.copytree(ROOT / "tests/fixtures/format-3-4-2", ".", dirs_exist_ok=True)
    cli("train", "grad/config.yaml", "train.stop_after_steps=18").ok()
    run = store.find("grad")
    assert (
        not (run.config.train.sampled_softmax or run.config.train.bigram_start) and "optim.lr" not in run.run["asked"]
    )
