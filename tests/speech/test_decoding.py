"""`hvdlm.CtcDecoder`: the search against all paths, and every kind of model and of unit."""

import math
import tracemalloc
from collections import defaultdict
from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest
import torch

import hvdlm
from hvdlm.scoring.arpa import ArpaModel
from hvdlm.scoring.lm import LanguageModel
from hvdlm.speech.decoding import prefixes, segments
from tests.scoring.ngrams import write_arpa
from tests.speech.emissions import LETTERS, heard, plain_lines


@pytest.fixture(scope="module")
def lm(mixture):
    return hvdlm.load(mixture)


def all_texts(log_probs, tokens):
    """Each text's probability, from all paths. The first token is the blank."""
    totals = defaultdict(float)
    for path in product(range(len(tokens)), repeat=len(log_probs)):
        text = (
            "".join(tokens[unit] for unit, _ in groupby(path) if unit)
            .replace("|", " ")
            .replace("▁", " ")
            .replace("</w>", " ")
        )
        totals[" ".join(text.split())] += math.exp(log_probs[range(len(path)), path].sum())
    return totals


@pytest.mark.parametrize("tokens", [["<blank>", "|", "a", "t", "s"], ["<blk>", "▁a", "▁at", "t", "▁"]])
@pytest.mark.parametrize("model", ["run", "mixture"])
def test_a_wide_beam_finds_what_all_paths_give(request, model, tokens):
    lm, random = hvdlm.load(request.getfixturevalue(model)), torch.Generator().manual_seed(0)
    for weight, bonus in [(0, 0), (0.3, 2), (0.8, 6), (0.5, -1)]:
        log_probs = (2 * torch.randn(5, len(tokens), generator=random)).log_softmax(1).numpy()
        acoustic = all_texts(log_probs, tokens)
        scores = dict(zip(acoustic, lm.score(acoustic), strict=True))
        best = max(acoustic, key=lambda t: math.log(acoustic[t]) + weight * scores[t] + bonus * len(t.split()))
        decoder = hvdlm.CtcDecoder(lm, tokens, lm_weight=weight, word_bonus=bonus, beam=1000)
        (decoded,) = decoder.lists([("", log_probs)])
        assert decoded.candidates[0] == pytest.approx(
            (best, math.log(acoustic[best]), scores[best], len(best.split())), abs=1e-3
        )


@pytest.mark.parametrize("tokens", [["<blank>", "|", "a", "t"], ["<blk>", "▁a", "a", "▁", "a</w>"]])
def test_every_candidate_of_a_narrow_beam_has_its_exact_acoustic_score(lm, tokens, monkeypatch):
    monkeypatch.setattr(prefixes, "_TAIL", 2)  # so that the lattice joins many paths
    log_probs = torch.randn(6, len(tokens), generator=torch.Generator().manual_seed(0)).log_softmax(1).numpy()
    acoustic = all_texts(log_probs, tokens)
    (decoded,) = hvdlm.CtcDecoder(lm, tokens, lm_weight=0.1, word_bonus=2, beam=6).lists([("", log_probs)], size=12)
    possible = [each for each in decoded.candidates if each.acoustic > -1000]
    assert len(possible) > 6 and decoded.candidates[0].text in acoustic
    for each in possible:
        assert each.acoustic == pytest.approx(math.log(acoustic[each.text]), abs=1e-4)


def test_an_utterance_decodes_alike_alone_and_in_a_batch(lm, data):
    emissions = [heard(line, noise=2, seed=n) for n, line in enumerate(plain_lines(data.dev_text)[:8])]
    decoder = hvdlm.CtcDecoder(lm, LETTERS, lm_weight=0.5, word_bonus=1)
    together = decoder.decode([*emissions, np.zeros((0, len(LETTERS)))])
    assert together == [decoder.decode([each])[0] for each in emissions] + [""] and decoder.decode([]) == []
    assert together[:8] != [decoder.alphabet.greedy(each) for each in emissions]


def tokenizer_flags(kind):
    if kind == "subword-nmt":
        Path("codes").write_text("#version: 0.2\nt h\nth e</w>\nn a\nm e</w>\nv l\nu o\nf s\nz b\nr x\n")
        return ["--tokenizer", "codes"]
    if kind == "byte-level":
        from tokenizers import ByteLevelBPETokenizer

        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train(["text"], vocab_size=270, special_tokens=["</s>"], show_progress=False)
        tokenizer.save("tokenizer.json")
        return ["--tokenizer", "tokenizer.json"]
    return ["--model-type", kind]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word", "subword-nmt", "byte-level", "arpa"])
def test_any_model_mends_a_word_in_a_narrow_beam_and_spells_a_new_one(cli, kind):
    Path("text").write_text("the name of the value\nthe values of the names\nthe name\n" * 20)
    if kind == "arpa":
        lm = LanguageModel("words", ArpaModel(write_arpa()))
    else:
        cli("dump", "text", "text.h5", "--workers", 1, *tokenizer_flags(kind)).ok()
        cli("mix", "text.h5", "--output", "ngram").ok()
        lm = hvdlm.load("ngram")
    unclear = np.logaddexp(heard("thu nuva"), heard("the name") - 1)
    decoder = hvdlm.CtcDecoder(lm, LETTERS, lm_weight=0.3, beam=2)
    assert decoder.decode([unclear, heard("the zebra name", clarity=30)]) == ["the name", "the zebra name"]
    decoder.lm_weight = 0
    assert decoder.decode([unclear]) == ["thu nuva"]


def test_a_script_without_spaces_in_pieces_of_bytes(cli):
    Path("text").write_text("我们喜欢学习\n他们喜欢音乐\n" * 30 + "the name of a value\n")
    cli("dump", "text", "text.h5", "--workers", 1, *tokenizer_flags("byte-level")).ok()
    cli("mix", "text.h5", "--output", "ngram").ok()
    tokens = ["<blank>", *"我们门喜欢换学习"]
    unclear = np.logaddexp(heard("我门喜换学习", tokens), heard("我们喜欢学习", tokens) - 1)
    decoder = hvdlm.CtcDecoder(hvdlm.load("ngram"), tokens, lm_weight=0.5, beam=1, unit="char")
    assert decoder.decode([unclear]) == ["我们喜欢学习"]
    decoder = hvdlm.CtcDecoder(hvdlm.load("ngram"), tokens, lm_weight=0.05, hotwords=["门喜换"])
    assert decoder.decode([unclear]) == ["我门喜换学习"]
    decoder = hvdlm.CtcDecoder(hvdlm.load("ngram"), tokens, lm_weight=0.05)
    assert decoder.decode([unclear]) == ["我们喜欢学习"]


@pytest.mark.parametrize(
    ("tokens", "units"),
    [
        (["<blk>", "▁the", "▁na", "me"], [1, 2, 3]),
        (["[PAD]", "the", "na", "##me"], [1, 2, 3]),
        (["<blank>", "the", "na@@", "me"], [1, 2, 3]),
        (["-", "|", "the", "name"], [2, 1, 3, 1]),
        (["<blank>", "the</w>", "na", "me</w>"], [1, 2, 3]),
        (["<blank>", "_", "the", "name"], [2, 1, 3]),
        (["", " ", "the", "name"], [2, 1, 3]),
    ],
)
def test_each_toolkits_marks_for_words(lm, tokens, units):
    probabilities = np.eye(len(tokens))[[0, *units, 0]]
    assert hvdlm.CtcDecoder(lm, tokens, lm_weight=0.5).decode([probabilities]) == ["the name"]


@pytest.mark.parametrize("tokens", [["<blk>", "▁caf", "<0xC3>", "<0xA9>"], ["<blk>", "Ġcaf", "Ã", "©"]])
def test_a_character_in_two_units(lm, tokens):
    assert hvdlm.CtcDecoder(lm, tokens, lm_weight=0.5).decode([np.eye(4)[[1, 2, 3, 1]]]) == ["café caf"]


def test_a_short_clip_shows_an_unnamed_blank_and_a_shorter_one_fixes_nothing(lm):
    decoder = hvdlm.CtcDecoder(lm, LETTERS[1:], lm_weight=0.1)
    decoder.decode([heard("a")])
    assert decoder.decode([heard("the name of it")]) == ["the name of it"]


def test_the_text_keeps_the_recognisers_case(cli, data):
    Path("text").write_text(data.train_text.read_text().lower())
    cli("mix", "text", "--output", "ngram").ok()
    unclear = np.logaddexp(heard("thu nume"), heard("the name") - 1)
    decoder = hvdlm.CtcDecoder(hvdlm.load("ngram"), [t if "<" in t else t.upper() for t in LETTERS], lm_weight=0.5)
    assert decoder.decode([torch.tensor(unclear[None], dtype=torch.bfloat16)]) == ["THE NAME"]


def test_hotwords_win_only_as_whole_words_that_were_nearly_heard(lm):
    def decoded(said, hotwords):
        unclear = np.logaddexp(heard("the value is set"), heard(said))
        return hvdlm.CtcDecoder(lm, LETTERS, lm_weight=0.8, beam=4, hotwords=hotwords).decode([unclear])[0]

    assert decoded("the vaqzk is set", []) == "the value is set"
    assert decoded("the vaqzk iz zet", ["Vaqzk  iz-zet\n", "", "R2D2"]) == "the vaqzk iz zet"
    assert decoded("the vaqzk is set", ["vaqzkk", "aqzk", "vaqzk or"]) == "the value is set"
    assert decoded("the value is set", ["vaqzk"]) == "the value is set"


def test_a_misspelling_does_not_share_a_hotwords_gain(lm):
    unclear = np.logaddexp(heard("the zassachusettsian"), heard("the massachusettsian"))
    decoder = hvdlm.CtcDecoder(lm, LETTERS, lm_weight=0.3, hotwords=["ZASSACHUSETTSİAN"])
    (decoded,) = decoder.lists([("", unclear)], size=50)
    gains = {each.text: each.lm - lm.score([each.text])[0] for each in decoded.candidates}
    assert [
        text for text, gain in gains.items() if gain > 1 and "assach" in text and "zassachusettsian" not in text
    ] == []
    assert gains["the zassachusettsian"] > 10


def test_lists_differ_early_in_a_sentence_too(lm):
    rest = " is the name of the value of the name"
    unclear = np.logaddexp(heard("it" + rest, clarity=30), heard("at" + rest, clarity=30))
    (decoded,) = hvdlm.CtcDecoder(lm, LETTERS, lm_weight=0.2, beam=8).lists([("", unclear)], size=10)
    by_text = {each.text: each.acoustic for each in decoded.candidates}
    assert by_text == pytest.approx({"it" + rest: math.log(0.5), "at" + rest: math.log(0.5)}, abs=1e-3)


def test_a_long_utterance_is_cut_between_words_and_needs_no_more_memory(lm, data, monkeypatch):
    monkeypatch.setattr(segments, "_LONGEST", 150)
    monkeypatch.setattr(segments, "_SHORTEST", 20)
    monkeypatch.setattr("hvdlm.speech.decoding.decoder._MOST_SEARCHES", 2)
    decoder, peaks = hvdlm.CtcDecoder(lm, LETTERS, lm_weight=0.2), []
    for count in (1, 4, 16):
        text = " ".join(plain_lines(data.dev_text)[:2] * count)
        emissions = heard(text, clarity=30)
        tracemalloc.start()
        assert decoder.decode([emissions]) == [text]
        peaks.append(tracemalloc.get_traced_memory()[1] - 5 * emissions.nbytes)
        tracemalloc.stop()
    assert peaks[2] < 1.5 * max(peaks[:2])


def test_mistakes_in_python_are_named(lm):
    for options, message in [({"beam": 0}, "beam"), ({"hotwords": "name"}, "one string"), ({"blank": 99}, "column")]:
        with pytest.raises(hvdlm.UserError, match=message):
            hvdlm.CtcDecoder(lm, LETTERS, lm_weight=1, **options).decode([heard("a")])
    with pytest.raises(hvdlm.UserError, match=r"\[emissions\]"):
        hvdlm.CtcDecoder(lm, LETTERS, lm_weight=1).decode(heard("a"))
