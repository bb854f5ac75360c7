"""First values for the embedding and the output layer, with which a new model is a bigram model of its text.

A new block changes nothing, so a new model's logits are its output layer times its normed embedding. They should be
`log p(next) + PMI(previous, next)`. One direction, which all embeddings share, carries the first term. The others hold
the best factors of that width for the smoothed pointwise mutual information (PMI), as in Levy and Goldberg (2014).
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

#: It is added to a pair's count and to the count that chance would give it.
_SMOOTHING = 0.5
#: An id's errors weigh as its count to this power.
_WEIGHT_POWER = 0.25
#: The shared direction's part of an embedding's squared length.
_SHARED = 0.5
#: The embeddings' root mean square. At the usual 0.1, the first steps would overwrite what they know.
_SIZE = 0.3
#: The last norm's gain. The output layer is so much larger, and AdamW's steps disturb it so much less.
_GAIN = 0.5
#: More factors would take longer, and hold little but noise.
_MOST_FACTORS = 384
_ITERATIONS = 3
#: The counts that chance would give are reckoned for so many levels of frequency, so that no square matrix is needed.
_LEVELS = 64

Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Bigrams:
    #: Of each id of the vocabulary.
    counts: Tensor
    #: The ids whose pairs were counted, [2, pairs] places among those, and the count of each pair.
    ids: Tensor
    pairs: Tensor
    pair_counts: Tensor


def starting_weights(bigrams: Bigrams, dim: int, seed: int) -> dict[str, Tensor]:
    """By their names in a `Transformer`."""
    random = torch.Generator().manual_seed(seed)
    counts = bigrams.counts + 1.0
    rank = min(dim - 1, _MOST_FACTORS, len(bigrams.ids))
    previous, following = _pmi_factors(bigrams, rank, random)

    # A frequent id's factors fill its part of the embedding. A rare one's are short, and noise tells it from others.
    lengths = previous.square().sum(1)
    mean_length = (lengths * counts[bigrams.ids]).sum() / counts[bigrams.ids].sum()
    stretch = ((1 - _SHARED) * dim / mean_length).sqrt()
    room = torch.full_like(counts, (1 - _SHARED) * dim).index_add(0, bigrams.ids, -lengths * stretch**2).clamp(min=0)
    embedding = torch.randn(len(counts), dim, generator=random).mul_((room[:, None] / dim).sqrt() / 2)

    # The directions are random, since AdamW moves each channel equally fast, and so all should be alike.
    directions = torch.linalg.qr(torch.randn(dim, 1 + rank, generator=random)).Q.T
    shared, of_factors, length = directions[0], directions[1:], (_SHARED * dim) ** 0.5
    embedding.addr_(length - embedding @ shared, shared)
    embedding.index_add_(0, bigrams.ids, previous @ of_factors, alpha=float(stretch))
    head = torch.outer((counts.log() - counts.log().mean()) / length, shared)
    head.index_add_(0, bigrams.ids, following @ of_factors, alpha=1 / float(stretch))
    return {
        "embedding.weight": embedding.mul_(_SIZE),
        "norm.weight": torch.full([dim], _GAIN),
        "head.weight": head.div_(_GAIN),
    }


def _pmi_factors(bigrams: Bigrams, rank: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """By subspace iteration. Unlike singular vectors, its result does not jump with the rounding."""
    counts = bigrams.counts[bigrams.ids] + 1.0
    weights = counts[:, None] ** _WEIGHT_POWER
    by_chance = _by_chance(counts, float(bigrams.counts.sum()))
    seen = torch.log1p(bigrams.pair_counts / _SMOOTHING)

    def weighted_pmi(rows: Tensor, columns: Tensor) -> Product:
        matrix = _sparse(rows, columns, seen, len(counts))
        return lambda x: weights * (matrix @ (weights * x) - by_chance(weights * x))

    firsts, seconds = bigrams.pairs
    times, transposed_times = weighted_pmi(firsts, seconds), weighted_pmi(seconds, firsts)
    right = torch.randn(len(counts), rank, generator=random)
    for _ in range(_ITERATIONS):
        left = torch.linalg.qr(times(right)).Q
        right = transposed_times(left)

    # Each factor gets the square root of the singular values.
    squares, axes = torch.linalg.eigh(right.double().T @ right.double())
    roots = squares.clamp(min=1e-9 * float(squares[-1])) ** 0.25
    return left @ (axes * roots @ axes.T).float() / weights, right @ (axes / roots @ axes.T).float() / weights


def _sparse(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Tensor:
    """A square matrix. torch's own conversion to this layout takes several times the memory."""
    order = rows.numpy().argsort(kind="stable")
    starts = F.pad(rows.bincount(minlength=size).cumsum(0, dtype=torch.int32), (1, 0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this layout is in beta
        return torch.sparse_csr_tensor(starts, columns[order], values[order], (size, size))


def _by_chance(counts: Tensor, tokens: float) -> Product:
    """The product with the symmetric matrix of the smoothed logs of the pairs' counts, if ids were independent."""
    logs = counts.log()
    spacing = logs.max() / (_LEVELS - 1)
    level_of = F.one_hot((logs / spacing).round().long(), _LEVELS).float()
    levels = (spacing * torch.arange(_LEVELS)).exp()
    table = torch.log1p(levels[:, None] * levels / tokens / _SMOOTHING)
    return lambda x: level_of @ (table @ (level_of.T @ x))
