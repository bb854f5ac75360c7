"""Next-token probabilities for decoders that hand over whole prefixes."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from hvdlm.scoring.cache import State
from hvdlm.scoring.lm import LanguageModel
from hvdlm.scoring.packed import window_start

#: The model's ids, without the start symbol.
Prefix = tuple[int, ...]
#: What the model reads for a prefix: the start symbol and all of it, or beyond `max_len` its end.
_Window = tuple[int, ...]


class _Known(NamedTuple):
    state: State
    #: Its log probabilities are that row of that pass's.
    batch: Tensor
    row: int


class PrefixCache:
    """Remembers about `capacity` of the latest prefixes, and the beginnings of those."""

    def __init__(self, lm: LanguageModel, capacity: int, device: torch.device | None = None) -> None:
        """The probabilities are kept on `device`, or else on the model's."""
        self._lm = lm
        self._capacity = capacity
        self._limit = capacity
        self._device = device or lm.device
        self._max_len = lm.module.config.max_len
        self._known: OrderedDict[_Window, _Known] = OrderedDict()

    def __call__(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes, vocabulary]."""
        self.prepare(prefixes)
        return torch.stack([self.after(prefix) for prefix in prefixes])

    def __contains__(self, prefix: Prefix) -> bool:
        return self._window(prefix) in self._known

    def after(self, prefix: Prefix) -> Tensor:
        """[vocabulary], for a prefix that is there."""
        window = self._window(prefix)
        self._known.move_to_end(window)
        known = self._known[window]
        return known.batch[known.row]

    def prepare(self, prefixes: Sequence[Prefix]) -> None:
        """All are there afterwards. Whatever is missing of them takes one pass."""
        windows = [self._window(prefix) for prefix in prefixes]
        if len(self._known) > self._limit:
            self._forget_all_but([*windows, *islice(reversed(self._known), self._capacity // 2)])
        if missing := sorted(_beginnings(windows, self._known)):  # so each comes after its own beginning
            self._read(missing)

    def _window(self, prefix: Prefix) -> _Window:
        return (self._lm.bos_id, *prefix)[window_start(len(prefix), self._max_len) :]

    def _read(self, windows: list[_Window]) -> None:
        states: dict[_Window, State] = {(): State()}
        for window in windows:
            before = states.get(window[:-1]) or self._known[window[:-1]].state
            states[window] = self._lm.cache.extended(before, window[-1])
        del states[()]
        self._remember(states, self._lm.cache.log_probs(list(states.values())).to(self._device))

    def _remember(self, states: dict[_Window, State], log_probs: Tensor) -> None:
        for row, (window, state) in enumerate(states.items()):
            self._known[window] = _Known(state, log_probs, row)

    def _forget_all_but(self, windows: list[_Window]) -> None:
        wanted = _beginnings(windows, ())
        kept = {window: known for window, known in self._known.items() if window in wanted}
        self._known.clear()
        if kept:  # copied, or each would keep its whole pass alive
            batch = torch.stack([known.batch[known.row] for known in kept.values()])
            self._remember({window: known.state for window, known in kept.items()}, batch)
        self._limit = len(kept) + self._capacity // 2


def _beginnings(windows: Iterable[_Window], known: Container[_Window]) -> set[_Window]:
    """Of any length, the whole windows included, but for those that are known."""
    found = set()
    for window in windows:
        while window and window not in found and window not in known:
            found.add(window)
            window = window[:-1]
    return found
