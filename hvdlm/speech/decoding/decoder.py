"""`hvdlm.CtcDecoder`: many beam searches in step, and the exact scores of what they find."""

import gc
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hvdlm.common.errors import UserError
from hvdlm.common.lengths import sums_of
from hvdlm.scoring.lm import LanguageModel
from hvdlm.scoring.scorer import Scorer
from hvdlm.speech.decoding import DEFAULT_BEAM
from hvdlm.speech.decoding.alphabet import Alphabet, Tokens, names_of
from hvdlm.speech.decoding.beam_search import Search, margin_for, search
from hvdlm.speech.decoding.forward import Forward, LikelyUnits
from hvdlm.speech.decoding.hotwords import Hotwords
from hvdlm.speech.decoding.look_ahead import UNKNOWN_LETTER, UNKNOWN_WORD
from hvdlm.speech.decoding.piece_tree import PieceTree
from hvdlm.speech.decoding.prefixes import Prefixes, Scores, best_paths
from hvdlm.speech.decoding.segments import Candidate, cuts, joined
from hvdlm.speech.rescoring import spoken_units
from hvdlm.text.units import Unit

_SAMPLE_UTTERANCES, _SAMPLE_VALUES = 20, 1 << 22
#: Searches run side by side until their distributions would take about so many bytes.
_MEMORY, _MOST_SEARCHES = 1 << 29, 128
_NODES_PER_HYPOTHESIS = 2
#: So many texts get their exact scores in one pass.
_SCORED_AT_ONCE = 1024
#: A narrower beam scores only the texts within a part of its margin, since each costs a pass over a sentence.
_BEAM_OF_FULL_MARGIN = 128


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
    found: dict[int, dict[str, tuple[float, float]]] = field(default_factory=dict)

    @property
    def is_searched(self) -> bool:
        return len(self.found) == len(self.joints)

    @property
    def texts(self) -> list[str]:
        return [text for found in self.found.values() for text in found]


_Segment = tuple[_Utterance, int, LikelyUnits]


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
        self._phrases, self._hotwords = list(hotwords), Hotwords((), ())
        self._forward = Forward(())
        self._pieces = PieceTree(lm.model)

    def decode(self, emissions: Iterable[ArrayLike]) -> list[str]:
        """The best text for each array or tensor of [frames, tokens]: logits, log probabilities or probabilities."""
        if getattr(emissions, "ndim", None) == 2:
            raise UserError("expected a list of emissions, and got one utterance's; pass [emissions]")
        named = ((f"utterance {number}", each) for number, each in enumerate(emissions))
        return [decoded.candidates[0].text for decoded in self.lists(named)]

    def prepare(self, emissions: Iterator[tuple[str, ArrayLike]]) -> list[tuple[str, ArrayLike]]:
        """Take the first utterances, which show the blank and the case of the text. Returns them."""
        sample, values = [], 0
        for name, table in islice(emissions, _SAMPLE_UTTERANCES):
            sample.append((name, table))
            if (values := values + math.prod(getattr(table, "shape", ()))) > _SAMPLE_VALUES:
                break
        if sample:
            self.alphabet = alphabet = Alphabet(self._names, sample, self._blank)
            self.scorer = self.scorer.suited_to([alphabet.greedy(alphabet.table(*each)) for each in sample])
            self._forward = Forward(alphabet.texts)
            self._hotwords = self._hotwords or Hotwords(self._phrases, alphabet.texts)
        return sample

    def lists(
        self, emissions: Iterable[tuple[str, ArrayLike]], size: int = 1, advance: Callable[[int], Any] | None = None
    ) -> Iterator[Decoded]:
        """In the given order, with up to `size` candidates each. `advance` hears of each utterance that is searched."""
        emissions = iter(emissions)
        sample = [] if self.alphabet and self.alphabet.is_sure else self.prepare(emissions)
        if not (alphabet := self.alphabet):
            return
        waiting: deque[_Utterance] = deque()
        ended: list[_Utterance] = []
        texts = 0
        for utterance in self._searched(self._searches(chain(sample, emissions), alphabet, waiting), size):
            if advance and utterance.is_searched:
                advance(1)
            while waiting and waiting[0].is_searched:
                ended.append(waiting.popleft())
                texts += len(ended[-1].texts)
            if texts >= _SCORED_AT_ONCE:
                yield from self._scored(ended, size)
                ended, texts = [], 0
        yield from self._scored(ended, size)

    def _searches(
        self, emissions: Iterable[tuple[str, ArrayLike]], alphabet: Alphabet, waiting: deque[_Utterance]
    ) -> Iterator[tuple[Search, _Segment]]:
        """One for each segment. An utterance is added to `waiting` when its first is taken."""
        weights = self.lm_weight, self.word_bonus
        prefixes = Prefixes(self._pieces, self.scorer.tokenizer, self._hotwords, self._unit, *weights)
        for name, given in emissions:
            table = alphabet.table(name, given)
            starts, joints = zip(*cuts(alphabet.best_units(table), alphabet.texts), strict=True)
            utterance = _Utterance(Decoded(name, len(table), alphabet.greedy(table), []), joints)
            waiting.append(utterance)
            for number, part in enumerate(np.split(table, starts[1:])):
                likely = LikelyUnits.of(alphabet.log_probs(part), self.beam)
                yield search(likely, alphabet.texts, prefixes, self.beam), (utterance, number, likely)

    def _searched(self, searches: Iterator[tuple[Search, _Segment]], size: int) -> Iterator[_Utterance]:
        """Yields a segment's utterance when its search has ended, and has made room for the next."""
        per_search = _NODES_PER_HYPOTHESIS * self.beam * self._pieces.bytes_per_node
        room = min(_MOST_SEARCHES, 1 + _MEMORY // (1 + per_search))
        running = dict(islice(searches, room))
        while running:
            wanted, ends = [], {}
            with _without_garbage_collection():
                for each in running:
                    try:
                        wanted += next(each)
                    except StopIteration as end:
                        ends[each] = self._worth_scoring(best_paths(end.value, max(size, self.beam)), size)
            self._pieces.read(wanted)
            for each, found in ends.items():
                utterance, number, likely = running.pop(each)
                acoustic = self._forward.log_probs(list(found), likely)
                utterance.found[number] = dict(zip(found, zip(acoustic, found.values(), strict=True), strict=True))
                yield utterance
            running.update(islice(searches, len(ends)))

    def _worth_scoring(self, paths: Iterator[tuple[str, Scores]], size: int) -> dict[str, float]:
        """The search's scores lack the sentence's end, and count all splits, so a close second may yet win.

        Returns each text's gain from hotwords.
        """
        found: dict[str, float] = {}
        floor, margin = -math.inf, margin_for(self.beam) * min(1, self.beam / _BEAM_OF_FULL_MARGIN)
        for text, scores in paths:
            floor = max(floor, scores.total - margin)
            if scores.total < floor and len(found) >= size:
                break
            found[text] = scores.gain
        return found

    def _scored(self, utterances: list[_Utterance], size: int) -> Iterator[Decoded]:
        weights = self.lm_weight, self.word_bonus
        texts = list(dict.fromkeys(text for utterance in utterances for text in utterance.texts))
        log_probs = dict(zip(texts, _log_probs(self.scorer, texts).tolist(), strict=True)) if texts else {}

        def ranked(found: dict[str, tuple[float, float]]) -> list[Candidate]:
            candidates = [
                Candidate(text, acoustic, log_probs[text] + gain, spoken_units(text, self._unit))
                for text, (acoustic, gain) in found.items()
            ]
            return sorted(candidates, key=lambda candidate: -candidate.total(*weights))[:size]

        for utterance in utterances:
            segments = [ranked(utterance.found[number]) for number in range(len(utterance.joints))]
            yield replace(utterance.decoded, candidates=joined(segments, utterance.joints, weights, size))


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
