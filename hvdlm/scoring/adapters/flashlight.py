"""For flashlight-text's decoders, and torchaudio's CTC decoder on top of them."""

from collections.abc import Sequence

from flashlight.lib.text.decoder import LM, LMState

from hvdlm.scoring.adapters.mapping import PieceMap
from hvdlm.scoring.adapters.prefixes import Prefix, PrefixCache
from hvdlm.scoring.lm import LanguageModel


class FlashlightLM(LM):
    """`vocabulary` names the decoder's indices: its pieces, or with `words=True` the words of its lexicon.

    Keep a reference to this object while the decoder lives: the decoder does not.
    """

    def __init__(self, lm: LanguageModel, vocabulary: Sequence[str], *, words: bool = False, cache: int = 2000) -> None:
        super().__init__()
        self._end, self._next = lm.eos_id, PrefixCache(lm, cache)
        if words:
            self._spellings = [tuple(lm.encode(word)) for word in vocabulary]
        else:
            self._spellings = [() if i is None else (i,) for i in PieceMap(lm, vocabulary).ids]
        self._prefixes: dict[LMState, Prefix] = {}

    def start(self, start_with_nothing: bool) -> LMState:
        state = LMState()
        self._prefixes = {state: ()}
        return state

    def score(self, state: LMState, index: int) -> tuple[LMState, float]:
        return self._extend(state, index, self._spellings[index])

    def finish(self, state: LMState) -> tuple[LMState, float]:
        return self._extend(state, -1, (self._end,))

    def _extend(self, state: LMState, index: int, ids: Prefix) -> tuple[LMState, float]:
        prefix, child = self._prefixes[state], state.child(index)
        self._prefixes[child] = prefix + ids
        return child, sum(float(self._next([prefix + ids[:k]])[0, token]) for k, token in enumerate(ids))
