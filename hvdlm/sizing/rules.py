"""The rules that size a run. docs/sizing.md shows their fit, and `tools/bench/sizing.py` repeats it.

Unless stated, `weights` counts the matrices of the blocks, and `tokens` all that a run trains on, with repeats.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class CorpusSize:
    #: Of one epoch, in which a corpus with a weight of 3 counts three times.
    tokens: int
    sentences: int
    #: The tokens that can be trained on without repeats.
    distinct: int
    vocab_size: int
    #: The built-in corpus is for trying hvdlm out, so its run should be short.
    is_builtin: bool = False

    def scaled_to(self, tokens: int) -> "CorpusSize":
        """A corpus of so many distinct tokens, with sentences like these."""
        return CorpusSize(tokens, math.ceil(self.sentences * tokens / self.tokens), tokens, self.vocab_size)


@dataclass(frozen=True)
class Law:
    """Above a floor that depends on the corpus, the loss per word is a power of the weights plus one of the tokens."""

    weights_scale: float
    weights_power: float
    tokens_scale: float
    tokens_power: float
    #: Any number of further epochs of a million tokens is worth at most this many new corpora.
    repeats: float
    #: Any number of weights is worth at most this many for each distinct token.
    weights_per_token: float

    def loss(self, weights: float, tokens: float, distinct: float, batch: float) -> float:
        """With the rate and the weight decay of the rules below."""
        new = self.worth(tokens, distinct)
        useful = new / (1 + max(0, batch / best_batch(new) - 1) / _CRITICAL_BATCH)
        used = 1 / (1 / weights + 1 / (self.weights_per_token * distinct))
        return self._for_lack_of_weights(used) + self._for_lack_of_tokens(useful)

    def worth(self, tokens: float, distinct: float) -> float:
        """In new tokens. The form, and the 15.39 for large corpora, are from Muennighoff et al., arXiv 2305.16264."""
        if tokens <= distinct:
            return tokens
        repeats = min(15.39, self.repeats * (distinct / 1e6) ** 0.3)
        return distinct * (1 + repeats * -math.expm1((1 - tokens / distinct) / repeats))

    def imbalance(self, weights: float, tokens: float) -> float:
        """It is 0 where more weights and more new tokens are an equally good use of time, and above for too few."""
        from_weights = self.weights_power * self._for_lack_of_weights(weights) * (1 + _OTHER_WORK / weights)
        return math.log(from_weights / (self.tokens_power * self._for_lack_of_tokens(tokens)))

    def _for_lack_of_weights(self, weights: float) -> float:
        return self.weights_scale * (weights / 1e6) ** -self.weights_power

    def _for_lack_of_tokens(self, tokens: float) -> float:
        return self.tokens_scale * (tokens / 1e6) ** -self.tokens_power


LAW = Law(
    weights_scale=0.244, weights_power=0.38, tokens_scale=0.924, tokens_power=0.436, repeats=2.37, weights_per_token=8.0
)
#: The output layer and the element-wise work of a small model take as long as so many weights.
_OTHER_WORK = 2e6
#: A batch of this many times the best one, on top of that, needs twice the tokens.
_CRITICAL_BATCH = 14
#: A run with a budget ends early before it exceeds these.
MOST_EPOCHS, MOST_WEIGHTS_PER_TOKEN = 40, 100
FEWEST_STEPS_IN_SUB_EPOCH, MOST_EVALUATIONS = 500, 40


def epochs(distinct: int) -> int:
    """Without a budget: 6 for 100,000 tokens, 4 for two million, and 2 for a billion."""
    return min(8, max(1, round(4 * (distinct / 2e6) ** -0.14)))


def best_batch(tokens: float) -> float:
    """Fitted up to four million tokens. From about a billion on, it is the rule of Bergsma et al., arXiv 2505.13738."""
    return min(1024 * (tokens / 1e6) ** 0.74, 62.7 * tokens**0.383)


def learning_rate(optimizer: str, dim: int, batch: int, tokens: float) -> float:
    """It falls with the width and with the number of steps, and rises a little with the batch."""
    if optimizer == "sgd":
        return 1.0
    by_width = 0.01 * (128 / max(dim, 64)) ** 0.8 if optimizer == "muon" else 0.004 * 128 / max(dim, 128)
    return by_width * max(1, batch / 2048) ** 0.1 * max(1, tokens / batch / 1000) ** -0.2


def weight_decay(lr: float, batch: int, weights: int, tokens: float, distinct: int) -> float:
    """The weights forget in `batch / (lr * decay)` tokens. With repeats, they must do so before a sentence returns.

    Here, `weights` includes the output layer.
    """
    memory = 1.084 * tokens * (tokens / weights) ** -0.527  # arXiv 2505.13738
    if tokens > distinct:
        memory = min(memory, 1.25 * distinct * (tokens / distinct) ** -0.42 * (weights / distinct) ** -0.15)
    return batch / (lr * max(memory, 30 * batch))


def epoch_split(corpus: CorpusSize, tokens: float, batch: int) -> int:
    sub_epoch = max(FEWEST_STEPS_IN_SUB_EPOCH * batch, tokens / MOST_EVALUATIONS)
    return max(1, min(corpus.sentences, int(corpus.tokens / sub_epoch)))


def vocab_size(text_bytes: float, alphabet: int) -> int:
    """4,000 pieces for 5 MB, and twice as many for 16 times the text. At least half are more than a character."""
    for_text = 2 + round(math.log2(text_bytes / 5e6) / 4)
    for_alphabet = math.ceil(math.log2(2 * alphabet / 1000))
    return 1000 * 2 ** max(0, min(5, for_text), for_alphabet)
