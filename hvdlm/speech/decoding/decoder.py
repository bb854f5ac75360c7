"""`hvdlm.CtcDecoder`: many beam searches in step, and the exact scores of what they find."""

import gc
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hvdlm.common.errors import UserError
from hvdlm.common.lengths import sums_of
from hvdlm.scoring.lm import LanguageModel
from hvdlm.scoring.scorer import Scorer
from hvdlm.speech.decoding import DEFAULT_BEAM
from hvdlm.speech.decoding.alphabet import Alphabet, Tokens, names_of
from hvdlm.speech.decoding.beam_search import Search, margin_for, search
from hvdlm.speech.decoding.hotwords import Hotwords
from hvdlm.speech.decoding.look_ahead import UNKNOWN_LETTER, UNKNOWN_WORD
from hvdlm.speech.decoding.piece_tree import PieceTree
from hvdlm.speech.decoding.prefixes import Prefixes, best_paths
from hvdlm.speech.decoding.segments import Candidate, cuts, joined
from hvdlm.speech.rescoring import spoken_units
from hvdlm.text.units import Unit

#: The first utterances show the emissions' blank, and the case of their text.
SAMPLE_UTTERANCES = 20
#: Searches run side by side until their distributions would take about so many bytes.
_MEMORY, _MOST_SEARCHES = 1 << 29, 128
_NODES_PER_HYPOTHESIS = 2
#: So many texts get their exact scores in one pass.
_SCORED_AT_ONCE = 1024


@dataclass
class Decoded:
    name: str
    frames: int
    greedy: str
    #: The best comes first.
    candidates: list[Candidate]


@dataclass
class _Utterance:
    decoded: Decoded
    joints: Sequence[str]
    #: For each segment whose search has ended: texts, with their acoustic scores and their hotwords' gains.
    found: dict[int, list[tuple[str, float, float]]] = field(default_factory=dict)


class CtcDecoder:
    """A CTC prefix beam search with a language model, which needs no lexicon.

    `tokens` names the emissions' columns: a list, a dict from names to columns, or the recogniser's vocabulary file.
    `blank` is its column, for tokens that do not say. `hotwords` are names or phrases to prefer.
    """

    def __init__(
        self,
        lm: LanguageModel,
        tokens: Tokens,
        *,
        lm_weight: float,
        word_bonus: float = 0.0,
        beam: int = DEFAULT_BEAM,
        hotwords: Iterable[str] = (),
        blank: int | None = None,
        unit: Unit = "word",
    ) -> None:
        if not (beam >= 1 and 0 <= lm_weight < math.inf and math.isfinite(word_bonus)):
            raise UserError("the beam must be 1 or more, lm_weight 0 or more, and word_bonus a finite number")
        if isinstance(hotwords, str):
            raise UserError("expected a list of hotwords, and got one string; pass [text]")
        self.lm_weight, self.word_bonus, self.beam = lm_weight, word_bonus, beam
        self.scorer = lm.scorer
        self.alphabet: Alphabet | None = None
        self._names, self._blank, self._unit = names_of(tokens), blank, unit
        self._hotwords = Hotwords(hotwords)
        self._pieces = PieceTree(lm.model)

    def decode(self, emissions: Iterable[ArrayLike]) -> list[str]:
        """The best text for each array or tensor of [frames, tokens]: logits, log probabilities or probabilities."""
        if getattr(emissions, "ndim", None) == 2:
            raise UserError("expected a list of emissions, and got one utterance's; pass [emissions]")
        named = ((f"utterance {number}", each) for number, each in enumerate(emissions))
        return [decoded.candidates[0].text for decoded in self.lists(named)]

    def prepare(self, sample: Sequence[tuple[str, ArrayLike]]) -> Alphabet:
        self.alphabet = alphabet = Alphabet(self._names, sample, self._blank)
        self.scorer = self.scorer.suited_to([alphabet.greedy(alphabet.log_probs(*each)) for each in sample])
        return alphabet

    def lists(self, emissions: Iterable[tuple[str, ArrayLike]], size: int = 1) -> Iterator[Decoded]:
        """In the given order. Each has up to `size` candidates, and any further ones that came close to the best."""
        emissions = iter(emissions)
        if not (sample := list(islice(emissions, 1 if self.alphabet else SAMPLE_UTTERANCES))):
            return
        alphabet = self.alphabet or self.prepare(sample)
        utterances: deque[_Utterance] = deque()

        def segments() -> Iterator[tuple[_Utterance, int, NDArray[np.float32]]]:
            for name, table in chain(sample, emissions):
                log_probs = alphabet.log_probs(name, table)
                starts, joints = zip(*cuts(log_probs, alphabet.texts), strict=True)
                utterances.append(_Utterance(Decoded(name, len(log_probs), alphabet.greedy(log_probs), []), joints))
                for number, part in enumerate(np.split(log_probs, starts[1:])):
                    yield utterances[-1], number, part

        ended: list[_Utterance] = []
        texts = 0
        for _ in self._searched(segments(), alphabet.texts, size):
            while utterances and len(utterances[0].found) == len(utterances[0].joints):
                ended.append(utterances.popleft())
                texts += sum(map(len, ended[-1].found.values()))
            if texts >= _SCORED_AT_ONCE:
                yield from self._scored(ended, size)
                ended, texts = [], 0
        yield from self._scored(ended, size)

    def _searched(
        self, segments: Iterator[tuple[_Utterance, int, NDArray[np.float32]]], texts: Sequence[str], size: int
    ) -> Iterator[None]:
        """Yields after each pass of the model. A search that has ended makes room for the next."""
        pieces = self._pieces
        prefixes = Prefixes(pieces, self.scorer.tokenizer, self._hotwords, self._unit, self.lm_weight, self.word_bonus)
        room = min(_MOST_SEARCHES, 1 + _MEMORY // (1 + _NODES_PER_HYPOTHESIS * self.beam * pieces.bytes_per_node))
        running: dict[Search, tuple[_Utterance, int]] = {}
        while (fresh := list(islice(segments, room - len(running)))) or running:
            starts = pieces.starts(len(fresh))
            for utterance, number, log_probs in fresh:
                running[search(log_probs, texts, prefixes, starts.pop(), self.beam)] = utterance, number
            paths = []
            with _without_garbage_collection():
                for each in list(running):
                    try:
                        paths += next(each)
                    except StopIteration as end:
                        utterance, number = running.pop(each)
                        utterance.found[number] = self._worth_scoring(best_paths(end.value, max(size, self.beam)), size)
            pieces.read(paths)
            yield

    def _worth_scoring(
        self, paths: Iterator[tuple[str, float, float, float]], size: int
    ) -> list[tuple[str, float, float]]:
        """The search's scores lack the sentence's end, and count all splits, so a close second may yet win."""
        found, floor = [], -math.inf
        for text, score, acoustic, gain in paths:
            floor = max(floor, score - margin_for(self.beam) * min(1, self.beam / 128))
            if score < floor and len(found) >= size:
                break
            found.append((text, acoustic, gain))
        return found

    def _scored(self, utterances: list[_Utterance], size: int) -> Iterator[Decoded]:
        weights = self.lm_weight, self.word_bonus
        texts = [
            text for utterance in utterances for _, found in sorted(utterance.found.items()) for text, _, _ in found
        ]
        log_probs = iter(_log_probs(self.scorer, texts).tolist() if texts else [])
        for utterance in utterances:
            segments = [
                [
                    Candidate(text, acoustic, next(log_probs) + gain, spoken_units(text, self._unit))
                    for text, acoustic, gain in found
                ]
                for _, found in sorted(utterance.found.items())
            ]
            for candidates in segments:
                candidates.sort(key=lambda candidate: -candidate.total(*weights))
            utterance.decoded.candidates = joined(segments, utterance.joints, weights, size)
            yield utterance.decoded


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A search makes many small objects, and looking for cycles among them would take a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _log_probs(scorer: Scorer, texts: list[str]) -> NDArray[np.float64]:
    """The model's own, but for unknown words, which cost what they do in the search."""
    block, scores = scorer.scored(texts)
    if not block.unknown:
        return sums_of(scores, block.lengths)
    is_unknown = block.tokens == scorer.tokenizer.ids.unk
    words = sorted({word for text in texts for word in text.split()})
    spelled = zip(words, scorer.encoded(words).sentences(), strict=True)
    unknown = {word for word, ids in spelled if (ids == scorer.tokenizer.ids.unk).any()}
    letters = np.array([sum(len(word) for word in text.split() if word in unknown) for text in texts])
    return sums_of(np.where(is_unknown, UNKNOWN_WORD, scores), block.lengths) + UNKNOWN_LETTER * letters
