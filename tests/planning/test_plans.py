"""`hvdlm-info --plan`, on this device and for cards that are not here."""

import argparse

import pytest

from hvdlm.cli.common import count
from hvdlm.config.sizing import rules
from hvdlm.planning.timing import StandIn
from hvdlm.reporting.cards import card_named
from tests.support import ROOT

RECIPES = sorted((ROOT / "configs").glob("*.yaml"))
TWO_DAYS = "--tokens", "900M", "--ranks", 4, "train.budget_minutes=2880"


@pytest.fixture
def plan(cli):
    return lambda *words: cli("info", "--plan", "--json", *words)


@pytest.mark.parametrize("cards", [["--gpu", "h100"], ["--memory", 24]], ids=["by name", "by size"])
def test_a_budget_on_absent_cards_is_filled_without_running_a_model(plan, monkeypatch, cards):
    monkeypatch.delattr(StandIn, "trainer")
    result = plan(*TWO_DAYS, *cards)
    row = result.json
    assert row["hours"] == pytest.approx(48, rel=0.01) and row["fits"] and row["shard_optimizer"]
    assert row["steps"] == pytest.approx(row["epochs"] * 900e6 / row["batch_tokens"], abs=1)
    assert "built-in" not in result.err + row["assumed"] and "warning" not in result.err


@pytest.mark.parametrize(("words", "peak"), [([], 989e12), (["train.precision=fp32"], 67e12)])
def test_the_hours_follow_from_the_stated_share_of_the_peak(plan, words, peak):
    row = plan("--tokens", "900M", "--gpu", "h100", "--ranks", 2, *words).json
    multiplied = row["parameters"] - row["vocab_size"] * row["dim"]
    seconds = 6 * multiplied * row["tokens"] / (2 * peak * row["mfu"])
    assert row["hours"] == pytest.approx(seconds / 3600, rel=0.1) and 0.2 < row["mfu"] < 0.66
    assert f"{100 * row['mfu']:.0f}% of the published peak of {peak / 1e12:.0f} TFLOP/s" in row["assumed"]


def test_faster_cards_get_a_larger_model_for_the_same_budget(plan):
    slow, fast = (plan(*TWO_DAYS, "--gpu", name).json for name in ("t4", "h100"))
    assert fast["parameters"] > 2 * slow["parameters"] and fast["tokens"] > slow["tokens"]


def test_the_vocabulary_is_the_one_that_the_dump_would_choose(plan):
    row = plan("--tokens", "900M", "--gpu", "a100").json
    assert row["vocab_size"] == rules.vocab_size(4e9, 30) == 16_000 and "16,000 pieces" in row["assumed"]
    assert plan("--tokens", "900M", "--gpu", "a100", "--vocab-size", "10025").json["vocab_size"] == 10_025


def test_cards_that_would_idle_are_warned_of_and_the_advice_helps(plan):
    words = ROOT / "configs/librispeech-bpe-24x1024.yaml", "--tokens", "900M", "--ranks", 4, "--memory", 24
    idle = plan(*words)
    assert "warning: the cards would idle" in idle.err and "338 tokens per card" in idle.json["advice"]
    batch = idle.json["advice"].partition("train.batch_tokens towards ")[2].partition(",")[0]
    busy = plan(*words, f"train.batch_tokens={batch}").json
    assert busy["advice"] is None and busy["hours"] < idle.json["hours"] / 3


def test_a_run_that_is_too_small_for_its_cards_is_not_told_to_raise_its_batch(plan):
    advice = plan("--tokens", "1M", "--gpu", "h100", "--ranks", 8).json["advice"]
    assert "take fewer cards" in advice and "batch_tokens" not in advice


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_has_a_plan(plan, recipe):
    row = plan(recipe, "--tokens", "100M", "--gpu", "rtx4090", "--ranks", 2).json
    assert row["tokens"] == row["epochs"] * 100e6 and row["steps"] >= row["tokens"] / row["batch_tokens"]
    assert row["fits"] and row["memory_bytes"] < 24 * 2**30


@pytest.mark.slow
def test_a_plan_for_two_days_times_only_small_models(plan, monkeypatch):
    timed, trainer = [], StandIn.trainer
    monkeypatch.setattr(StandIn, "trainer", lambda self, *rest: timed.append(self) or trainer(self, *rest))
    result = plan(*TWO_DAYS, "--vocab-size", 10025)
    assert result.json["hours"] == pytest.approx(48, rel=0.01) and "built-in" not in result.err
    assert len(timed) <= 3 and all(each.tokens < result.json["batch_tokens"] / 4 for each in timed)


@pytest.mark.slow
def test_a_model_that_is_too_large_for_this_device_still_has_a_plan(plan):
    row = plan("--tokens", "1B", "model.layers=96", "model.dim=16384").json
    assert row["parameters"] > 300e9 and not row["fits"] and row["hours"] > 10_000


@pytest.mark.parametrize("name", ["rtx4090", "4090", "RTX 4090", "NVIDIA GeForce RTX 4090", "rtx-4090"])
def test_a_card_is_known_by_any_spelling(name):
    assert card_named(name).name == "rtx4090"


def test_an_unknown_card_and_a_missing_corpus_are_refused(plan):
    plan("--gpu", "voodoo").refused("--gpu voodoo", "h100", "--memory")
    plan("data.train=absent.h5", "--gpu", "h100").refused("absent.h5", "--tokens")


def test_counts():
    assert list(map(count, ["900M", "1.5b", "32k", "9e8", "10025"])) == [9e8, 1.5e9, 32_000, 9e8, 10_025]
    for text in ["", "M", "0", "-5k", "1.5", "nan", "inf", "9X"]:
        with pytest.raises(argparse.ArgumentTypeError):
            count(text)
