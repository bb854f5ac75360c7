"""The bigram start: its counts, and the model that it gives."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hvdlm.data.frequencies import id_counts, pair_counts, sample_of
from hvdlm.model.bigrams import Bigrams, starting_weights


def bigrams_of(tokens, vocab_size, most_ids=None):
    counts = id_counts(tokens, vocab_size)
    ids = np.argsort(-counts, kind="stable")[:most_ids]
    return Bigrams(*map(torch.from_numpy, (counts, ids, *pair_counts(tokens, ids, vocab_size))))


def chain(size=60, length=60_000):
    """A text whose true bigram model has a few factors, and that model's loss."""
    random = np.random.default_rng(0)
    logits = random.normal(size=(size, 4)) @ random.normal(size=(4, size)) / 2 - np.log(np.arange(1, size + 1))
    probs = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    tokens, sums = [0], probs.cumsum(1)
    for drawn in random.random(length):
        tokens.append(min(size - 1, sums[tokens[-1]].searchsorted(drawn)))
    tokens = np.array(tokens, np.uint16)
    return tokens, -np.log(probs[tokens[:-1], tokens[1:]]).mean()


def loss_of(weights, tokens):
    embedding, gain, head = (weights[f"{name}.weight"] for name in ("embedding", "norm", "head"))
    ids = torch.from_numpy(tokens.astype(np.int64))
    return F.cross_entropy(F.rms_norm(embedding, gain.shape, gain)[ids[:-1]] @ head.T, ids[1:]).item()


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_pairs_of_the_chosen_ids_are_counted(dtype):
    tokens, ids = np.random.default_rng(0).integers(9, size=500).astype(dtype), np.array([7, 2, 3, 0])
    pairs, counts = pair_counts(tokens, ids, 9)
    expected = Counter(pair for pair in pairwise(tokens.tolist()) if set(pair) <= set(ids))
    assert dict(zip(map(tuple, ids[pairs].T.tolist()), counts.tolist(), strict=True)) == expected


def test_a_sample_is_the_whole_of_a_small_corpus_and_follows_the_weights_of_large_ones(data):
    corpus, size = data.corpus, len(data.corpus.tokens)
    assert np.array_equal(sample_of([corpus], [1], 10 * size), corpus.tokens)
    assert len(sample_of([corpus], [1], size // 2)) == pytest.approx(size / 2, rel=0.25)
    assert len(sample_of([corpus, corpus], [1, 0.5], 10 * size)) == pytest.approx(1.5 * size, rel=0.1)


@pytest.mark.parametrize(("dim", "most_ids"), [(16, None), (16, 30), (128, None)])
def test_the_first_model_has_most_of_what_bigrams_gain_over_unigrams(dim, most_ids):
    tokens, best = chain()
    counts = np.bincount(tokens)
    unigrams = -np.log(counts / counts.sum())[tokens].mean()
    loss = loss_of(starting_weights(bigrams_of(tokens, 64, most_ids), dim, seed=0), tokens)
    assert unigrams - loss > 0.5 * (unigrams - best) > 0.1


@pytest.mark.parametrize("tokens", [[3, 0], [3, 3], [1, 2] * 50, list(range(40))])
def test_a_text_with_next_to_no_pairs_gives_finite_weights(tokens):
    weights = starting_weights(bigrams_of(np.array(tokens, np.uint16), 50), 8, seed=0)
    assert all(weight.abs().max() < 100 for weight in weights.values())
