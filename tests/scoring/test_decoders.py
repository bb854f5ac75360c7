import string
from pathlib import Path

import numpy as np
import pytest
import torch
from espnet.nets.batch_beam_search import BatchBeamSearch
from espnet.nets.scorer_interface import BatchScorerInterface
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.dictionary import Dictionary

import hvdlm
from hvdlm.scoring.adapters.espnet import EspnetScorer
from hvdlm.scoring.adapters.flashlight import FlashlightLM
from hvdlm.scoring.adapters.fusion import PrefixCache, model_ids
from hvdlm.scoring.adapters.icefall import IcefallLM
from hvdlm.scoring.inference import token_log_probs
from hvdlm.scoring.kv_cache import KeyValueCache
from hvdlm.text.form import Form

GOOD, BAD = "the value of the name", "the value of the of"


@pytest.fixture
def lm(run):
    lm = hvdlm.load(run)
    assert len(lm.encode(GOOD)) == len(lm.encode(BAD)) == 5 and lm.score([GOOD]) > lm.score([BAD])
    return lm


@pytest.fixture
def pieces(lm):
    """ESPnet's list: as long as the model's, with every ordinary id shifted."""
    return ["<blank>", "<unk>", *lm.pieces[3:], "<sos/eos>"]


def acoustics(vocabulary, *candidates):
    """Scores that cannot tell the candidates apart."""
    scores = np.full((len(candidates[0]), len(vocabulary)), -100, np.float32)
    for candidate in candidates:
        scores[range(len(candidate)), [vocabulary.index(name) for name in candidate]] = 0
    return scores


def spelled(lm, text):
    return [lm.pieces[i] for i in lm.encode(text)]


def test_flashlight_without_a_lexicon(lm, pieces):
    adapter, emissions = FlashlightLM(lm, pieces, cache=3), acoustics(pieces, spelled(lm, BAD), spelled(lm, GOOD))
    options = flashlight.LexiconFreeDecoderOptions(5, 4, 50, 1.0, 0, False, flashlight.CriterionType.CTC)
    decoder = flashlight.LexiconFreeDecoder(options, adapter, 0, 0, [])
    for _ in range(2):
        best = decoder.decode(emissions.ctypes.data, *emissions.shape)[0]
        assert [pieces[i] for i in best.tokens if i] == spelled(lm, GOOD)
        assert best.lmScore == pytest.approx(lm.score([GOOD])[0], abs=1e-3)


def test_flashlight_with_a_lexicon_of_words(lm):
    words, sounds = ["the", "value", "qzx", "<unk>"], ["-", "|", "T", "V"]
    trie, adapter = flashlight.Trie(len(sounds), 1), FlashlightLM(lm, words, words=True)
    for index, sound in [(0, 2), (2, 3), (1, 3)]:
        trie.insert([sound, 1], index, 0)
    options = flashlight.LexiconDecoderOptions(9, 4, 90, 1.0, 0, -np.inf, 0, False, flashlight.CriterionType.CTC)
    decoder, emissions = (
        flashlight.LexiconDecoder(options, trie, adapter, 1, 0, 3, [], False),
        acoustics(sounds, "T|V|"),
    )
    found = {
        " ".join(words[i] for i in h.words if i >= 0): h.lmScore for h in decoder.decode(emissions.ctypes.data, 4, 4)
    }
    assert next(iter(found)) == "the value"
    assert [found["the value"], found["the qzx"]] == pytest.approx(lm.score(["the value", "the qzx"]), abs=1e-3)


def test_espnets_batch_beam_search(lm, pieces):
    class Acoustics(BatchScorerInterface):
        def batch_score(self, ys, states, xs):
            return xs[:, ys.shape[1] - 1], [None] * len(ys)

    x = torch.from_numpy(acoustics(pieces, *([*spelled(lm, text), "<sos/eos>", "<sos/eos>"] for text in (BAD, GOOD))))
    scorer, end = EspnetScorer(lm, pieces), len(pieces) - 1
    search = BatchBeamSearch({"am": Acoustics(), "lm": scorer}, {"am": 1.0, "lm": 0.5}, 3, len(pieces), end, end)
    best = search(x)[0]
    assert [pieces[i] for i in best.yseq[1:-1]] == spelled(lm, GOOD)
    assert float(best.scores["lm"]) == pytest.approx(lm.score([GOOD])[0], abs=1e-3)
    assert scorer.score(best.yseq[:-1], None, x)[0][end] == pytest.approx(lm.score_tokens([GOOD])[0][-1], abs=1e-4)


def test_icefalls_contract(lm):
    pieces = ["<blk>", "<sos/eos>", "<unk>", *reversed(lm.pieces[3:])]
    adapter, ids = IcefallLM(lm, pieces, 0.3).to("cpu").eval(), [pieces.index(piece) for piece in spelled(lm, GOOD)]
    assert (adapter.lm_type, adapter.lm_scale, adapter.sos_id) == ("transformer", 0.3, 1)
    x = torch.tensor([[1, *ids[:n], *[0] * (5 - n)] for n in range(6)])
    log_probs, state = adapter.score_token(x, torch.arange(1, 7))
    assert state is None and log_probs.shape == (6, len(pieces))
    assert log_probs[range(6), [*ids, 1]].tolist() == pytest.approx(lm.score_tokens([GOOD])[0], abs=1e-4)


def test_a_missing_piece_is_named(lm, pieces):
    with pytest.raises(hvdlm.UserError, match="▁ZEBRA"):
        EspnetScorer(lm, [*pieces[:-2], "▁ZEBRA", pieces[-1]])


def test_flashlights_own_dictionary_and_a_trie_of_many_words(lm, data):
    words = sorted(set(data.train_text.read_text().split()))[:260]
    adapter = FlashlightLM(lm, Dictionary(words), words=True)
    start = adapter.start(False)
    expected = [sum(scores[:-1]) for scores in lm.score_tokens(words)]
    assert [adapter.score(start, index)[1] for index in range(260)] == pytest.approx(expected, abs=1e-3)
    after_one, first = adapter.score(start, 250)
    after_two, second = adapter.score(after_one, 7)
    total = first + second + adapter.finish(after_two)[1]
    assert total == pytest.approx(lm.score([f"{words[250]} {words[7]}"])[0], abs=1e-3)
    with pytest.raises(hvdlm.UserError, match="create_word_dict"):
        FlashlightLM(lm, {"the": [["t", "h", "e"]]}, words=True)


def test_a_bar_as_the_word_boundary(cli, data, corpus_of):
    corpus_of(data.lines, "letters", "--model-type", "char")
    cli("train", *data.words, "data.train=letters.h5", "data.dev=null", "run_dir=run").ok()
    lm, pieces = hvdlm.load("run"), ["-", "|", "a", "t"]
    total = total_of(FlashlightLM(lm, pieces), map(pieces.index, "|at||a|"))
    assert total == pytest.approx(lm.score(["at a"])[0], abs=1e-3)


@pytest.mark.parametrize("max_len", [512, 6])
def test_the_cache_gives_whole_sentences_scores_while_it_forgets_and_slides(lm, max_len):
    lm.module.config = lm.module.config.model_copy(update={"max_len": max_len})
    cache, random = PrefixCache(lm, 20), np.random.default_rng(0)
    beam, totals = [()], [0.0]
    for _ in range(14):
        log_probs = cache(beam)
        parents, tokens = random.integers(len(beam), size=90), random.integers(3, 40, size=90)
        beam = [(*beam[parent], int(token)) for parent, token in zip(parents, tokens, strict=True)]
        totals = [totals[parent] + log_probs[parent, t].item() for parent, t in zip(parents, tokens, strict=True)]
    expected = token_log_probs(lm.module, np.array(beam, np.int32).ravel(), np.full(90, 14), lm.bos_id)
    assert totals == pytest.approx(expected.reshape(90, 14).sum(1), abs=1e-3)
    assert len(cache._known) < 14 * 90 / 2 and lm.model.cache._size < 14 * 90 / 1.5


def test_flashlight_works_ahead_for_the_words_in_its_beam(lm, monkeypatch):
    words, passes, read = ["the", "value", "of", "name"], [], KeyValueCache.distributions
    monkeypatch.setattr(
        KeyValueCache, "distributions", lambda *given, **named: passes.append(1) or read(*given, **named)
    )
    adapter = FlashlightLM(lm, words, words=True)
    states = [adapter.start(False)]
    for _ in range(3):
        states = [adapter.score(state, index)[0] for state in states for index in range(len(words))]
    assert len(passes) == 3  # for 21 histories


def total_of(adapter, indices):
    state, total = adapter.start(False), 0
    for index in indices:
        state, score = adapter.score(state, index)
        total += score
    return total + adapter.finish(state)[1]


@pytest.mark.parametrize("adapter", [FlashlightLM, EspnetScorer, lambda lm, pieces: IcefallLM(lm, pieces, 0.3)])
def test_smaller_units_than_the_models_are_refused(lm, adapter):
    letters = [piece for piece in lm.pieces if len(piece) == 1]
    for units in (letters, lm.pieces[: len(lm.pieces) * 3 // 4] + letters):
        with pytest.raises(hvdlm.UserError, match="spells words with pieces"):
            adapter(lm, units)
    with pytest.raises(hvdlm.UserError, match="words=True"):
        FlashlightLM(lm, ["<blank>", "|", *"etaoin"])


def test_pieces_in_another_case_are_read_in_the_models(lm, pieces):
    capitals = [piece.upper() for piece in pieces if piece == piece.lower() and not piece.startswith("<")]
    indices = [capitals.index(piece.upper()) for piece in spelled(lm, GOOD)]
    assert total_of(FlashlightLM(lm, capitals), indices) == pytest.approx(lm.score([GOOD])[0], abs=1e-3)
    with pytest.raises(hvdlm.UserError, match="letter case"):
        model_ids(lm.tokenizer.in_form(Form("lower")), pieces + capitals)


def test_letters_and_words_for_a_model_that_spells_the_space(cli, data, corpus_of):
    Path("letters.txt").write_text("\n".join(["<unk>", "</s>", "<space>", *string.ascii_lowercase]))
    corpus_of(data.lines, "corpus", "--tokenizer", "letters.txt")
    cli("train", *data.words, "data.train=corpus.h5", "data.dev=null", "run_dir=run").ok()
    lm = hvdlm.load("run")
    expected = pytest.approx(lm.score(["at a"])[0], abs=1e-3)
    assert total_of(FlashlightLM(lm, ["-", "|", "A", "T"]), [2, 3, 1, 2, 1]) == expected
    assert total_of(FlashlightLM(lm, ["A", "AT"], words=True), [1, 0]) == expected
