"""The probability that a sentence begins with some letters, under a model of pieces or words.

It is the sum over the ways to split the letters into whole pieces and the beginning of a further one, as in Vieira and
others (2024, arXiv:2412.03719). So an unfinished word is judged by the model itself, after its whole history, and no
lexicon is needed. Only the likeliest splits are kept, and the model reads one only once it matters.
"""

import math
from operator import itemgetter
from typing import Any

from hvdlm.speech.decoding.piece_tree import LEAST, SPACE, Node, PieceTree, Stem, Unread

#: What a word that the model cannot spell costs, and each of its letters.
UNKNOWN_WORD, UNKNOWN_LETTER = math.log(0.003), math.log(0.08)
_MOST_SPLITS = 4
#: Of the whole probability: a split with less is dropped, and one with more is read.
_KEPT_SHARE, _READ_SHARE = 1e-4, 0.2

#: Tokens that were read, tokens that were not, and the beginning of the next.
Split = tuple[Node, Unread, Stem]


class Beginning:
    """Some letters. Without `splits`, its last word is an unknown one."""

    __slots__ = ("log_prob", "penalty", "splits", "terms", "wanted", "word_letters", "word_start")

    def __init__(self, splits: list[Split], penalty: float, word_start: Split, word_letters: int) -> None:
        self.splits = splits
        #: For the unknown words before this one.
        self.penalty = penalty
        self.word_start, self.word_letters = word_start, word_letters
        self.log_prob = 0.0
        #: The ways to go on. Each has a factor, running sums and a stem, and the shares that they give add up to 1.
        self.terms: list[tuple[float, Any, Stem]] = []
        #: What the model should read, since a guess stands in for it.
        self.wanted: list[tuple[Node, Unread]] = []

    def chance_of(self, byte: int) -> float:
        """That it comes next. Most extensions need no more than this, since they are dropped."""
        total = 0.0
        for factor, sums, stem in self.terms:
            if longer := stem.longer[byte]:
                total += factor * (sums[longer.high] - sums[longer.low] + LEAST)
        return total


class LookAhead:
    def __init__(self, pieces: PieceTree) -> None:
        self._pieces = pieces

    def start(self) -> Beginning:
        split = self._pieces.start(), (), self._pieces.before_first_word
        beginning = Beginning([split], 0.0, split, 0)
        self.judge(beginning)
        return beginning

    def extended(self, before: Beginning, letter: bytes) -> Beginning:
        splits, root = before.splits, self._pieces.root
        for byte in letter:
            longer, first = [], root.longer[byte]
            for node, unread, stem in splits:
                if within := stem.longer[byte]:
                    longer.append((node, unread, within))
                if first and stem.token is not None:
                    longer.append((node, (*unread, stem), first))
            splits = longer
        if letter != b" ":
            after = Beginning(splits, before.penalty, before.word_start, before.word_letters + 1)
        elif splits:
            after = Beginning(splits, before.penalty, splits[0], 0)
        else:
            after = self._after_unknown(before)
        self.judge(after)
        return after

    def _after_unknown(self, before: Beginning) -> Beginning:
        pieces, (node, unread, _) = self._pieces, before.word_start
        split = node, (*unread, *pieces.unknown), pieces.root.longer[SPACE] or pieces.root
        return Beginning([split], before.penalty + unknown_cost(before.word_letters), split, 0)

    def judge(self, beginning: Beginning) -> None:
        """Set its probability from what the model has read by now, and drop its unlikely splits."""
        splits = beginning.splits or [beginning.word_start]
        reference, guess = splits[0][0].log_prob, self._pieces.guess
        judged, total = [], 1e-300
        for node, unread, stem in splits:
            while unread and unread[0] in node.children:
                node, unread = node.children[unread[0]], unread[1:]
            so_far, predictor = math.exp(min(node.log_prob - reference, 300)), node
            for piece in unread:
                so_far *= predictor.probability(piece)
                predictor = guess
            mass = so_far * (predictor.sums[stem.high] - predictor.sums[stem.low] + LEAST)
            judged.append((mass, so_far, predictor, (node, unread, stem)))
            total += mass
        beginning.log_prob = reference + math.log(total) + beginning.penalty
        if not beginning.splits:
            beginning.log_prob += unknown_cost(beginning.word_letters)
            return

        judged.sort(key=itemgetter(0), reverse=True)
        beginning.splits, beginning.terms, beginning.wanted = [], [], []
        for mass, so_far, predictor, split in judged[:_MOST_SPLITS]:
            if beginning.splits and mass < _KEPT_SHARE * total:
                break
            node, unread, stem = split
            beginning.splits.append(split)
            beginning.terms.append((so_far / total, predictor.sums, stem))
            if stem.token is not None:
                sums = predictor.children.get(stem, guess).sums
                beginning.terms.append((so_far / total * predictor.probability(stem), sums, self._pieces.root))
            # After a space, the guess is good enough until the next letter comes, and many prefixes end before that.
            if unread and mass >= _READ_SHARE * total and beginning.word_letters:
                beginning.wanted.append((node, unread))
        if not beginning.word_letters:
            beginning.word_start = beginning.splits[0]


def unknown_cost(letters: int) -> float:
    return UNKNOWN_WORD + letters * UNKNOWN_LETTER
