"""What every kind of model must do, so that perplexity, rescoring and the adapters need not know which it is."""

import gc
import math
import weakref
from pathlib import Path

import pytest

import hvdlm
from hvdlm.scoring.adapters.flashlight import FlashlightLM
from hvdlm.scoring.adapters.fusion import PrefixCache
from hvdlm.scoring.arpa import ArpaModel
from hvdlm.scoring.lm import LanguageModel
from tests.scoring.ngrams import ARPA, write_arpa

SENTENCES = ["the name", "", "name zebra the", "the name " * 5]


@pytest.fixture(params=["network", "mixture", "counts", "arpa", "arpa of pieces"])
def lm(request, cli, data, run):
    if request.param == "mixture":
        return hvdlm.load(request.getfixturevalue("mixture"))
    if request.param == "counts":
        cli("mix", data.train, "--output", "counts").ok()
        return hvdlm.load("counts")
    if request.param == "network":
        return hvdlm.load(run)
    if request.param == "arpa":
        return LanguageModel("words", ArpaModel(write_arpa()))
    return LanguageModel("pieces", ArpaModel(write_arpa("▁the", "▁name"), hvdlm.load(run).tokenizer))


def test_steps_agree_with_whole_sentences(lm):
    for sentence, expected in zip(SENTENCES, lm.score_tokens(SENTENCES), strict=True):
        ids, states, found = lm.encode(sentence), [lm.start()], []
        for token, target in zip([lm.bos_id, *ids], [*ids, lm.eos_id], strict=True):
            log_probs, states = lm.step(states, [token])
            found.append(log_probs[0, target].item())
        assert found == pytest.approx(expected, abs=1e-4)


def test_a_tree_of_prefixes_agrees_with_reading_each(lm):
    prefixes = [tuple(lm.encode(sentence)) for sentence in SENTENCES]
    for prefix, found in zip(prefixes, PrefixCache(lm, 10)(prefixes), strict=True):
        *before, last = lm.bos_id, *prefix
        expected, _ = lm.step([lm.model.read(before)], [last])
        assert found.tolist() == pytest.approx(expected[0].tolist(), abs=1e-4)


def test_a_decoder_gets_the_sentences_score(lm):
    adapter = FlashlightLM(lm, ["name", "the"], words=True)
    state, first = adapter.score(adapter.start(False), 1)
    state, second = adapter.score(state, 0)
    assert first + second + adapter.finish(state)[1] == pytest.approx(lm.score(["the name"])[0], abs=1e-4)


def test_an_arpa_model_samples_and_never_predicts_the_start_symbol():
    Path("lm.arpa").write_text(ARPA.format(a="the", b="name").replace("-99\t<s>", "0\t<s>"))  # as lmplz writes it
    lm = LanguageModel("lm.arpa", ArpaModel("lm.arpa"))
    log_probs, _ = lm.step([lm.start()], [lm.bos_id])
    assert log_probs[0, lm.bos_id] == pytest.approx(-99 * math.log(10))
    assert lm.generate([""], temperature=0, max_tokens=2) == ["the name"]
    with pytest.raises(hvdlm.UserError, match="not a network"):
        _ = lm.module


def test_a_dropped_network_frees_its_memory_at_once(run):
    lm = hvdlm.load(run)
    lm.step([lm.start()], [lm.bos_id])
    cache = weakref.ref(lm.model.cache)
    gc.disable()
    try:
        del lm
        assert cache() is None
    finally:
        gc.enable()
