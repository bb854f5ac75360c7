"""Counting n-grams for modified Kneser-Ney (Chen and Goodman, 1998), with the estimates of KenLM's `lmplz`.

The longest n-grams, and those that begin a sentence, keep their counts. Any other has an adjusted count: the number of
different tokens that came before it. Those all lie in one subtree of contexts, so each bucket is counted by itself.
Only the bigrams and the unigrams are joined afterwards.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdlm.common.console import progress_bar
from hvdlm.counts.buckets import Buckets, in_order
from hvdlm.counts.tree import Array, Contexts, Header, LevelWriter, array_types, codes_of
from hvdlm.data.corpus import Corpus

#: Counts that would take more than both of these lose their rarest contexts.
MOST_BYTES, _BYTES_PER_TOKEN = 2e9, 5
_HIGHEST_CUTOFF = 64
#: The size is estimated from so many buckets.
_TRIAL_BUCKETS = 64
#: For a text whose counts of counts give no estimate, as in `lmplz --discount_fallback`.
_USUAL_DISCOUNTS = [0.5, 1.0, 1.5]
_ID_BITS = 32
_ID_MASK = (1 << _ID_BITS) - 1


class _Ngrams(NamedTuple):
    """Sorted and distinct. A key holds a context's index, and then a follower's id."""

    keys: Array
    counts: Array

    @classmethod
    def counted(cls, keys: Array) -> "_Ngrams":
        keys.sort()
        firsts = _firsts(keys)
        return cls(keys[firsts], np.diff(firsts, append=len(keys)))

    def joined(self, other: "_Ngrams") -> "_Ngrams":
        keys, counts = (np.concatenate(both) for both in zip(self, other, strict=True))
        places = keys.argsort(kind="stable")
        firsts = _firsts(keys[places])
        return _Ngrams(keys[places[firsts]], np.add.reduceat(counts[places], firsts))

    @property
    def contexts(self) -> Array:
        return self.keys >> _ID_BITS

    @property
    def followers(self) -> Array:
        return self.keys & _ID_MASK


def _firsts(ascending: Array) -> Array:
    return np.flatnonzero(np.r_[True, ascending[1:] != ascending[:-1]][: len(ascending)])


def _counts_of_counts(counts: Array) -> Array:
    """How many n-grams have a count of 1, 2, 3 and 4."""
    return np.bincount(np.minimum(counts, 5), minlength=6)[1:5]


class _Depth(NamedTuple):
    """A bucket's contexts of one depth, before any is dropped."""

    oldest: Array
    parents: Array
    occurrences: Array
    ngrams: _Ngrams


def _count_bucket(rows: Array, eos: int) -> list[_Depth]:
    """For each depth from 1 on."""
    deepest = rows.shape[1] - 1
    halves = rows.view(np.uint16).reshape(len(rows), deepest + 1, rows.itemsize // 2)  # NumPy sorts these by radix
    digits = [digit for column in reversed(range(deepest)) for digit in halves[:, column].T]
    *context, targets = np.ascontiguousarray(rows.take(np.lexsort(digits), 0).T)

    # Downwards: find where each context's rows begin.
    differs, goes_on = np.arange(len(rows)) == 0, np.full(len(rows), True)
    indices = np.zeros(len(rows), np.int64)
    found = []
    for depth, oldest in enumerate(context, 1):
        differs[1:] |= oldest[1:] != oldest[:-1]
        is_first = differs & goes_on
        firsts = np.flatnonzero(is_first)
        parents = indices[firsts]
        indices = is_first.cumsum() - 1
        occurrences = np.bincount(indices[goes_on])
        ends_here = goes_on & (oldest == eos) if depth < deepest else goes_on
        found.append((oldest[firsts], parents, occurrences, indices[ends_here] << _ID_BITS | targets[ends_here]))
        goes_on = goes_on & ~ends_here

    # Upwards: each n-gram counts once for the one that lacks its oldest token.
    depths: list[_Depth] = []
    shortened = np.zeros(0, np.int64)
    for oldest, parents, occurrences, own_keys in reversed(found):
        ngrams = _Ngrams.counted(np.concatenate([own_keys, shortened]))
        depths.append(_Depth(oldest, parents, occurrences, ngrams))
        shortened = parents[ngrams.contexts] << _ID_BITS | ngrams.followers
    return depths[::-1]


class _Counted(NamedTuple):
    """A bucket, ready to be written."""

    #: Their contexts are ids. The next bucket may add to the counts of the last one.
    bigrams: _Ngrams
    #: The nearest token of each context of depth 2.
    nearest: Array
    #: From depth 2 on.
    levels: list[Contexts]
    counts_of_counts: list[Array]


def _pruned(depths: list[_Depth], cutoff: int) -> _Counted:
    first, *deeper = depths
    kept = [depth.occurrences >= cutoff for depth in deeper]
    parents = [depth.parents[is_kept] for depth, is_kept in zip(deeper, kept, strict=True)]
    levels = []
    for depth, is_kept, as_parents in zip(deeper, kept, [*parents[1:], None], strict=False):
        contexts, size = depth.ngrams.contexts, len(is_kept)
        stays = is_kept[contexts]
        children = np.zeros(0, np.int64) if as_parents is None else np.bincount(as_parents, minlength=size)[is_kept]
        sizes = np.bincount(contexts, minlength=size)[is_kept]
        codes = codes_of(depth.ngrams.counts[stays])
        levels.append(Contexts(depth.oldest[is_kept], children, sizes, depth.ngrams.followers[stays], codes))
    ids = first.oldest.astype(np.int64)
    bigrams = _Ngrams(ids[first.ngrams.contexts] << _ID_BITS | first.ngrams.followers, first.ngrams.counts)
    nearest = ids[parents[0]] if deeper else ids[:0]
    return _Counted(bigrams, nearest, levels, [_counts_of_counts(depth.ngrams.counts) for depth in deeper])


class _Writer:
    """Takes the buckets in their order."""

    def __init__(self, folder: Path, order: int, vocab_size: int, types: dict[str, str], stack: ExitStack) -> None:
        self.levels = [LevelWriter(folder, depth, types, stack) for depth in range(order)]
        self.counts_of_counts = np.zeros((order, 4), np.int64)
        self._size = vocab_size
        self._unigram_counts, self._children = np.zeros((2, vocab_size), np.int64)
        #: The bigrams of the ids from `_next_id` on, which the next bucket may add to.
        self._open = _Ngrams(*np.zeros((2, 0), np.int64))
        self._next_id = 0

    def add(self, bucket: _Counted) -> None:
        for depth, (contexts, counts) in enumerate(zip(bucket.levels, bucket.counts_of_counts, strict=True), 2):
            self.levels[depth].append(contexts)
            self.counts_of_counts[depth] += counts
        self._children += np.bincount(bucket.nearest, minlength=self._size)
        self._open = self._open.joined(bucket.bigrams)
        self._write_bigrams(before=int(self._open.contexts.max(initial=0)))

    def _write_bigrams(self, before: int) -> None:
        """Depth 1 has a context for every id."""
        end = np.searchsorted(self._open.keys, before << _ID_BITS)
        done = _Ngrams(*(values[:end] for values in self._open))
        self._open = _Ngrams(*(values[end:] for values in self._open))
        ids = np.arange(self._next_id, before)
        sizes = np.bincount(done.contexts - self._next_id, minlength=len(ids))
        self.levels[1].append(Contexts(ids, self._children[ids], sizes, done.followers, codes_of(done.counts)))
        self.counts_of_counts[1] += _counts_of_counts(done.counts)
        self._unigram_counts += np.bincount(done.followers, minlength=self._size)
        self._next_id = before

    def finish(self) -> None:
        self._write_bigrams(before=self._size)
        seen = np.flatnonzero(self._unigram_counts)
        counts = self._unigram_counts[seen]
        root = Contexts(np.zeros(1), np.array([self._size]), np.array([len(seen)]), seen, codes_of(counts))
        self.levels[0].append(root)
        self.counts_of_counts[0] = _counts_of_counts(counts)


def _discounts(counts_of_counts: Array) -> list[float]:
    if not counts_of_counts[:3].all():
        return _USUAL_DISCOUNTS
    n = dict(enumerate(counts_of_counts.tolist(), 1))
    y = n[1] / (n[1] + 2 * n[2])
    discounts = [count - (count + 1) * y * n[count + 1] / n[count] for count in (1, 2, 3)]
    return discounts if all(0 < taken < count for count, taken in enumerate(discounts, 1)) else _USUAL_DISCOUNTS


def _cutoff(buckets: Buckets, order: int, eos: int, types: dict[str, str], most_bytes: float, threads: int) -> int:
    """The lowest that makes the counts fit, judged by buckets from all over."""
    width = {name: np.dtype(dtype).itemsize for name, dtype in types.items()}
    per_context = width["oldest"] + width["first_child"] + width["first_follower"]
    per_ngram = width["followers"] + width["codes"]
    allowed = max(most_bytes / buckets.rows, _BYTES_PER_TOKEN)
    if (order - 1) * (per_context + per_ngram) <= allowed:
        return 1

    def trial(bucket: int) -> tuple[int, Array]:
        """Its rows, and its bytes by their contexts' occurrences."""
        rows = buckets.read(bucket)
        first, *deeper = _count_bucket(rows, eos)
        sizes = np.zeros(_HIGHEST_CUTOFF + 1)
        sizes[-1] = per_ngram * len(first.ngrams.keys)
        for depth in deeper:
            occurrences = np.minimum(depth.occurrences, _HIGHEST_CUTOFF)
            sizes += per_context * np.bincount(occurrences, minlength=len(sizes))
            sizes += per_ngram * np.bincount(occurrences[depth.ngrams.contexts], minlength=len(sizes))
        return len(rows), sizes

    tried = range(0, len(buckets), max(1, len(buckets) // _TRIAL_BUCKETS))
    rows, sizes = zip(*in_order(trial, tried, threads), strict=True)
    by_cutoff = np.sum(sizes, 0)[::-1].cumsum()[::-1] / sum(rows)
    return next((cutoff for cutoff in range(1, _HIGHEST_CUTOFF) if by_cutoff[cutoff] <= allowed), _HIGHEST_CUTOFF)


def _shown(work: Iterator[int], action: str, tokens: int) -> None:
    with closing(work), progress_bar(action, tokens, "token") as advance:  # type: ignore[type-var]
        for done in work:
            advance(done)


def count(
    corpora: Sequence[Corpus], name: str, order: int, folder: Path, threads: int, most_bytes: float = MOST_BYTES
) -> Header:
    """Write the counts of the corpora, as of one text, into a new folder. They do not depend on `threads`."""
    ids = corpora[0].tokenizer.ids
    tokens = sum(len(corpus.tokens) for corpus in corpora)
    types = array_types(ids.size, tokens)
    folder.mkdir()
    with ExitStack() as stack, tempfile.TemporaryFile(dir=folder) as spool:
        buckets = Buckets(corpora, order, types["followers"], spool)
        _shown(buckets.fill(threads), f"reading {name}", tokens)
        cutoff = _cutoff(buckets, order, ids.eos, types, most_bytes, threads)
        writer = _Writer(folder, order, ids.size, types, stack)

        def counted(bucket: int) -> tuple[int, _Counted]:
            rows = buckets.read(bucket)
            return len(rows), _pruned(_count_bucket(rows, ids.eos), cutoff)

        def written() -> Iterator[int]:
            for rows, bucket in in_order(counted, range(len(buckets)), threads):
                writer.add(bucket)
                yield rows

        _shown(written(), f"counting {name}", tokens)
        writer.finish()
    discounts = list(map(_discounts, writer.counts_of_counts))
    ngrams = sum(level.ngrams for level in writer.levels)
    return Header(order, ids.size, ids.eos, tokens, ngrams, discounts, cutoff, types)
