"""Next-token probabilities for decoders that hand over whole prefixes."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from hvdlm.scoring.incremental import State
from hvdlm.scoring.lm import LanguageModel

Prefix = tuple[int, ...]


class PrefixCache:
    """Remembers the latest prefixes, so that extending one costs a single step.

    A prefix holds the model's ids, without the start symbol.
    """

    def __init__(self, lm: LanguageModel, capacity: int) -> None:
        self._lm = lm
        self._capacity = capacity
        self._known: OrderedDict[Prefix, tuple[Tensor, State]] = OrderedDict()

    def __call__(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes, vocabulary]."""
        self.prepare(prefixes)
        return torch.stack([self.after(prefix) for prefix in prefixes])

    def __contains__(self, prefix: Prefix) -> bool:
        return prefix in self._known

    def after(self, prefix: Prefix) -> Tensor:
        """[vocabulary], for a prefix that is there."""
        self._known.move_to_end(prefix)
        return self._known[prefix][0]

    def prepare(self, prefixes: Sequence[Prefix]) -> None:
        """All are there afterwards. Those that are missing advance together, a token at a time."""
        while todo := list(dict.fromkeys(self._next(prefix) for prefix in prefixes if prefix not in self._known)):
            states = [self._known[prefix[:-1]][1] if prefix else self._lm.start() for prefix in todo]
            log_probs, after = self._lm.step(states, [prefix[-1] if prefix else self._lm.bos_id for prefix in todo])
            self._known.update(zip(todo, zip(log_probs, after, strict=True), strict=True))
        for prefix in prefixes:
            self._known.move_to_end(prefix)
        while len(self._known) > max(self._capacity, 2 * len(prefixes)):
            self._known.popitem(last=False)

    def _next(self, prefix: Prefix) -> Prefix:
        """The shortest unknown prefix on the way to this one."""
        while prefix and prefix[:-1] not in self._known:
            prefix = prefix[:-1]
        return prefix
