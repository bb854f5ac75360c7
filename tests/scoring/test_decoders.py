import numpy as np
import pytest
import torch
from espnet.nets.batch_beam_search import BatchBeamSearch
from espnet.nets.scorer_interface import BatchScorerInterface
from flashlight.lib.text import decoder as flashlight

import hvdlm
from hvdlm.scoring.adapters.espnet import EspnetScorer
from hvdlm.scoring.adapters.flashlight import FlashlightLM
from hvdlm.scoring.adapters.icefall import IcefallLM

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
