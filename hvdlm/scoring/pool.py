"""A key-value cache for a beam: each token is one row, which all prefixes that go through it share."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdlm.model.kernels.attention import attend
from hvdlm.model.transformer import Transformer

#: The rows of a prefix's tokens, from its first to its last.
Path = NDArray[np.int64]

#: So many paths attend together, over all the rows that any of them has. A batch of utterances shares few.
_GROUP = {"cpu": 64, "cuda": 1024}


class TokenPool:
    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._size = 0
        self._free: list[int] = []
        #: [layers, rows, keys and values, kv_heads, head_dim]
        self._cache: Tensor | None = None

    def new_row(self) -> int:
        if not self._free:
            before = self._size
            self._size += max(256, before // 2)
            self._free = list(range(before, self._size))
        return self._free.pop()

    def keep_only(self, rows: Iterable[int]) -> None:
        self._free = list(set(range(self._size)).difference(rows))

    @torch.inference_mode()
    def read(self, tokens: Sequence[int], paths: Sequence[Path]) -> Tensor:
        """Each token goes into its path's last row, all in one pass. Returns [tokens, vocabulary] for the next one."""
        model, device = self._model, self._model.device
        size = _GROUP[device.type]
        groups = [_visible(paths[first : first + size], device) for first in range(0, len(paths), size)]
        table = np.array([tokens, [len(path) - 1 for path in paths], [path[-1] for path in paths]])
        inputs, positions, rows = torch.from_numpy(table).to(device)

        def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            cache = self._with_room(k)[layer]
            cache.index_copy_(0, rows, torch.stack([k, v], 1))
            results = []
            for queries, (seen, mask) in zip(q.split(size), groups, strict=True):
                keys, values = cache.index_select(0, seen)[None].unbind(2)
                results.append(attend(queries[None], keys, values, mask))
            return torch.cat(results)

        hidden = model(inputs, positions, attention)
        return model.head(hidden).log_softmax(-1, dtype=torch.float32)

    def _with_room(self, keys: Tensor) -> Tensor:
        if self._cache is None or self._cache.shape[1] < self._size:
            larger = keys.new_empty(self._model.config.layers, self._size, 2, *keys.shape[1:])
            if self._cache is not None:
                larger[:, : self._cache.shape[1]] = self._cache
            self._cache = larger
        return self._cache


def _visible(paths: Sequence[Path], device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows that are on any of the paths, and [paths, those rows] for which is on which."""
    rows = np.concatenate(paths)
    used = np.bincount(rows) > 0
    columns = used.cumsum() - 1
    mask = np.zeros((len(paths), columns[-1] + 1), bool)
    mask[np.arange(len(paths)).repeat([len(path) for path in paths]), columns[rows]] = True
    return torch.from_numpy(np.flatnonzero(used)).to(device), torch.from_numpy(mask).to(device)
