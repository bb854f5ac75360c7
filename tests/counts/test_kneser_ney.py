"""The counts against a slow, obvious Kneser-Ney, and the exported ARPA file against KenLM."""

import math
import random
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import hvdlm
from hvdlm.counts import buckets, counting
from hvdlm.counts.kneser_ney import CorpusCounts, KneserNey
from hvdlm.counts.tree import COUNT_OF_CODE, codes_of
from hvdlm.data.corpus import Corpus


def sentences_of(corpus):
    return [tuple(ids.tolist()) for block in corpus.blocks() for ids in block.sentences()]


def plain_model(corpus, order, cutoff=1):
    """From the textbook, with dictionaries. Returns P(token | the tokens before it)."""
    raw = Counter()
    for ids in sentences_of(corpus):
        padded = ("<s>", *ids)
        for end in range(2, len(padded) + 1):
            raw.update(padded[start:end] for start in range(max(0, end - order), end))
    counts = Counter({gram: count for gram, count in raw.items() if len(gram) == order or gram[0] == "<s>"})
    counts.update(gram[1:] for gram in raw if len(gram) > 1)
    followers, occurrences, discounts = defaultdict(dict), Counter(), {}
    for gram, count in counts.items():
        followers[gram[:-1]][gram[-1]] = COUNT_OF_CODE[codes_of(np.array([count]))[0]]
        occurrences[gram[:-1]] += raw[gram]
    for length in range(1, order + 1):
        n = Counter(count for gram, count in counts.items() if len(gram) == length)
        found = [c - (c + 1) * n[1] / (n[1] + 2 * n[2]) * n[c + 1] / n[c] if n[1] and n[c] else 0 for c in (1, 2, 3)]
        discounts[length] = found if all(0 < d < c for c, d in enumerate(found, 1)) else [0.5, 1, 1.5]

    def probability(token, context):
        shorter = probability(token, context[1:]) if context else 1 / corpus.tokenizer.ids.size
        if not followers.get(context) or (len(context) > 1 and occurrences[context] < cutoff):
            return shorter
        own = followers[context]
        taken = {word: discounts[len(context) + 1][int(min(count, 3)) - 1] for word, count in own.items()}
        return (own.get(token, 0) - taken.get(token, 0) + sum(taken.values()) * shorter) / sum(own.values())

    return lambda token, before: probability(token, ("<s>", *before)[-(order - 1) :])


def our_probabilities(folder, header, ids):
    tokens = np.array(ids, np.int32)
    histories = np.ascontiguousarray(buckets.contexts_before(tokens, header.order - 1, header.eos).T)
    counts = CorpusCounts(KneserNey(Path(folder), header), histories)
    return (counts.weights() * counts.probabilities(tokens)).sum(0)


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "_BUCKET_ROWS", 40)
    monkeypatch.setattr(buckets, "_CHUNK_TOKENS", 900)


def assert_like_the_textbook(corpus, header, others):
    plain = plain_model(corpus, header.order, header.cutoff)
    for ids in sentences_of(corpus)[:10] + others[:10]:
        expected = [plain(token, ids[:place]) for place, token in enumerate(ids)]
        assert our_probabilities("counts", header, ids) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("order", [2, 3, 5, 7])
def test_the_counts_give_the_textbooks_probabilities(data, small_buckets, order):
    header = counting.count([data.corpus], "text", order, Path("counts"), threads=2)
    assert header.cutoff == 1
    assert_like_the_textbook(data.corpus, header, sentences_of(Corpus(data.dev)))


def test_ids_beyond_16_bits(cli, corpus_of, small_buckets):
    Path("words").write_text("".join(f"w{number}\n" for number in range(70_000)))
    choose = random.Random(0).choices
    lines = [" ".join(choose(["w1", "w65537", "w65536", "w0", "w69999", "w300"], k=6)) for _ in range(200)]
    corpus = Corpus(corpus_of(lines, "text", "--tokenizer", "words"))
    assert_like_the_textbook(corpus, counting.count([corpus], "text", 4, Path("counts"), threads=1), [])


def test_counts_that_would_be_too_large_lose_their_rare_contexts(corpus_of, small_buckets):
    choose = random.Random(0).choices
    words, weights = [f"w{number}" for number in range(40)], [1 / rank for rank in range(1, 41)]
    corpus = Corpus(
        corpus_of([" ".join(choose(words, weights, k=12)) for _ in range(900)], "t", "--model-type", "word")
    )
    header = counting.count([corpus], "text", 5, Path("counts"), threads=2, most_bytes=0)
    assert 1 < header.cutoff < 20
    assert 2 < sum(file.stat().st_size for file in Path("counts").iterdir()) / header.tokens < 6
    assert_like_the_textbook(corpus, header, [])


def test_the_files_do_not_depend_on_threads_or_buckets(data, monkeypatch):
    counting.count([data.corpus], "text", 4, Path("one"), threads=1)
    monkeypatch.setattr(buckets, "_BUCKET_ROWS", 7)
    counting.count([data.corpus], "text", 4, Path("many"), threads=3)
    for file in Path("one").iterdir():
        assert file.read_bytes() == Path("many", file.name).read_bytes(), file.name


def test_a_large_count_is_stored_within_five_percent():
    counts = np.unique(np.geomspace(1, 2**32, 5000).astype(np.int64))
    stored = COUNT_OF_CODE[codes_of(counts)]
    assert (stored == counts)[counts <= 64].all() and np.abs(stored / counts - 1).max() < 0.052


@pytest.mark.parametrize(("model_type", "order", "name"), [("bpe", 5, "lm.arpa"), ("word", 2, "lm.arpa.gz")])
def test_kenlm_gives_the_exported_file_our_scores(cli, data, model_type, order, name):
    cli("dump", data.train_text, "text.h5", "--model-type", model_type, "--vocab-size", 500, "--workers", 1).ok()
    cli("mix", "text.h5", "--output", "ngram", "--order", order).ok()
    assert cli("export", "ngram", name, "--json").json["order"] == order
    assert (Path(name).read_bytes()[:2] == b"\x1f\x8b") == name.endswith(".gz")
    for text in (data.dev_text, data.train_text):
        ours = cli("score", "ngram", text, "--per-token", "--json").json
        kenlms = cli("score", name, text, "--per-token", "--json", "--tokenizer", "ngram").json
        for one, other in zip(ours, kenlms, strict=True):
            assert other["log_probs"] == pytest.approx(one["log_probs"], abs=1e-4)


@pytest.mark.parametrize("text", ["a\n", "a a a a a a a a\n" * 100])
def test_the_least_of_texts(cli, text):
    Path("text").write_text(text)
    cli("dump", "text", "text.h5", "--model-type", "char", "--workers", 1).ok()
    cli("mix", "text.h5", "--output", "ngram").ok()
    cli("export", "ngram", "lm.arpa").ok()
    lm = hvdlm.load("ngram")
    log_probs, _ = lm.step([lm.start()], [lm.bos_id])
    assert log_probs.exp().sum() == pytest.approx(1, abs=1e-5) and math.isfinite(lm.score(["a b"])[0])
