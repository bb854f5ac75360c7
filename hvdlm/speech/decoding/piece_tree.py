"""A model's pieces by their spelling, and the token sequences that it has read.

The pieces are sorted by their bytes, so all that begin alike are neighbours. The running sum of a distribution in that
order then gives the probability that the next piece begins with any given bytes, by one subtraction.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdlm.common.jit import compiled
from hvdlm.scoring.token_model import TokenModel
from hvdlm.text.tokenizer import Tokenizer

#: What a running sum cannot resolve counts as this.
LEAST = 1e-17
#: The end of a sentence also ends a word, and no letter can follow it.
_END = b" \xff"
SPACE = ord(" ")


class Stem:
    """The pieces `low` to `high` in sorted order, which are those that begin with some bytes."""

    __slots__ = ("high", "longer", "low", "token")

    def __init__(self, low: int, high: int, token: int | None, longer: Mapping[int, "Stem | None"]) -> None:
        self.low, self.high = low, high
        #: The piece that is spelled just so, if there is one. It is the first of the range.
        self.token = token
        #: For each further byte, the stem that goes on with it.
        self.longer = longer


class _LongerStems(dict[int, Stem | None]):
    """Each is made when it is first asked for."""

    def __init__(self, text: bytes, low: int, high: int, spellings: list[bytes], tokens: list[int]) -> None:
        self._text, self._low, self._high, self._spellings, self._tokens = text, low, high, spellings, tokens

    def __missing__(self, byte: int) -> Stem | None:
        text, spellings = self._text + bytes([byte]), self._spellings
        low = bisect_left(spellings, text, self._low, self._high)
        high = bisect_left(spellings, self._text + bytes([byte + 1]), low, self._high)
        self[byte] = None
        if low < high:
            token = self._tokens[low] if spellings[low] == text else None
            self[byte] = Stem(low, high, token, _LongerStems(text, low, high, spellings, self._tokens))
        return self[byte]


class Node:
    """A token sequence that the model has read. It knows its continuations, and not its past, so that can be freed."""

    __slots__ = ("children", "exact", "log_prob", "state", "sums")

    def __init__(self, state: Any, log_prob: float) -> None:
        self.state, self.log_prob = state, log_prob
        self.children: dict[Stem, Node] = {}
        #: Running sums of the next token's probabilities. They are a guess if `exact` must be asked for each token.
        self.sums: Any = None
        self.exact: Callable[[int], float] | None = None

    def probability(self, piece: Stem) -> float:
        if piece.low == piece.high:  # the unknown word, whose cost is counted elsewhere
            return 1.0
        if self.exact and piece.token is not None:
            return math.exp(self.exact(piece.token)) + LEAST
        return self.sums[piece.low + 1] - self.sums[piece.low] + LEAST


#: Pieces that follow a node, and that the model has not read yet.
Unread = tuple[Stem, ...]


class PieceTree:
    def __init__(self, model: TokenModel) -> None:
        self._model = model
        ids = model.tokenizer.ids
        spellings = {**model.tokenizer.spellings(), ids.eos: _END}
        for absent in model.absent:
            spellings.pop(absent, None)
        tokens = sorted(spellings, key=spellings.__getitem__)
        self._order = np.array(tokens)
        in_order = [spellings[token] for token in tokens]
        self.root = Stem(0, len(tokens), None, _LongerStems(b"", 0, len(tokens), in_order, tokens))
        #: What the model reads for a word that it cannot spell.
        self.unknown: Unread = () if ids.unk is None else (Stem(0, 0, ids.unk, {}),)
        self.has_spaces = any(b" " in text for text in in_order if text != _END)
        #: Some tokenizers put a space before a sentence's first word too.
        self.before_first_word = (
            _begins_with_space(model.tokenizer, spellings) and self.root.longer[SPACE]
        ) or self.root

        #: Stands in for a node that has not been read.
        self.guess = Node(None, 0.0)
        unigrams = model.unigram_log_probs()
        self._asks_singly = unigrams is not None
        usual = np.full(ids.size, 1 / ids.size) if unigrams is None else np.exp(unigrams)
        self.guess.sums = _running_sums(usual.astype(np.float32), self._order).data
        self._start = Node(model.extended(model.start(), ids.bos), 0.0)
        self._predict([self._start])

    @property
    def bytes_per_node(self) -> int:
        return 0 if self._asks_singly else 8 * len(self._order)

    def start(self) -> Node:
        """Each search has its own, so that what it finds does not depend on what others have read."""
        node = copy(self._start)
        node.children = {}
        return node

    def read(self, paths: Iterable[tuple[Node, Unread]]) -> None:
        """Add these continuations to their nodes, in one pass of the model."""
        added = []
        for node, pieces in paths:
            for piece in pieces:
                if piece not in node.children:
                    assert piece.token is not None
                    node.children[piece] = child = Node(self._model.extended(node.state, piece.token), 0.0)
                    added.append((node, piece, child))
                node = node.children[piece]
        self._predict([child for _, _, child in added])
        for node, piece, child in added:
            child.log_prob = node.log_prob + math.log(node.probability(piece))

    def _predict(self, nodes: list[Node]) -> None:
        if self._asks_singly:
            for node in nodes:
                node.sums, node.exact = self.guess.sums, self._model.asking(node.state)
        elif nodes:
            probabilities = self._model.next_probs([node.state for node in nodes]).cpu().numpy()
            for node, row in zip(nodes, probabilities, strict=True):
                node.sums = _running_sums(row, self._order).data


def _begins_with_space(tokenizer: Tokenizer, spellings: dict[int, bytes]) -> bool:
    words = (word for text in spellings.values() if (word := text.decode(errors="replace").strip()).isalpha())
    firsts = (spellings[ids[0]] for ids in map(tokenizer.encode, words) if ids and ids[0] in spellings)
    return next(firsts, b"").startswith(b" ")


@compiled
def _running_sums(probabilities: NDArray[np.float32], order: NDArray[np.int64]) -> NDArray[np.float64]:
    sums, total = np.empty(len(order) + 1), 0.0
    sums[0] = 0
    for place in range(len(order)):
        total += probabilities[order[place]]
        sums[place + 1] = total
    return sums
