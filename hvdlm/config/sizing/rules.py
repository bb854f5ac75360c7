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
    #: The share of the tokens that is in sentences which repeat an earlier one, whatever the weights repeat.
    repeated: float = 0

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
        in_small_batches = tokens / (1 + max(0, batch / best_batch(tokens) - 1) / _CRITICAL_BATCH)
        useful = self.worth(in_small_batches, distinct)
        used = 1 / (1 / weights + 1 / (self.weights_per_token * distinct))
        return self._for_lack_of_weights(used) + self._for_lack_of_tokens(useful)

    def worth(self, tokens: float, distinct: float) -> float:
        """In new tokens. The form is from Muennighoff et al., arXiv 2305.16264."""
        if tokens <= distinct:
            return tokens
        repeats = self.worth_of_repeats(distinct)
        return distinct * (1 + repeats * -math.expm1((1 - tokens / distinct) / repeats))

    def worth_of_repeats(self, distinct: float) -> float:
        """Of any number of them, in new corpora. The 15.39 for large corpora is from that paper too."""
        return min(15.39, self.repeats * (distinct / 1e6) ** 0.3)

    def imbalance(self, weights: float, tokens: float) -> float:
        """It is 0 where more weights and more new tokens are an equally good use of time, and above for too few."""
        from_weights = self.weights_power * self._for_lack_of_weights(weights) * (1 + _OTHER_WORK / weights)
        return math.log(from_weights / (self.tokens_power * self._for_lack_of_tokens(tokens)))

    def _for_lack_of_weights(self, weights: float) -> float:
        return self.weights_scale * (weights / 1e6) ** -self.weights_power

    def _for_lack_of_tokens(self, tokens: float) -> float:
        return self.tokens_scale * (tokens / 1e6) ** -self.tokens_power


LAW = Law(
    weights_scale=0.245, weights_power=0.38, tokens_scale=0.926, tokens_power=0.436, repeats=2.49, weights_per_token=3.4
)
#: The output layer and the element-wise work of a small model take as long as so many weights.
_OTHER_WORK = 2e6
#: A batch of this many times the best one, on top of that, needs twice the tokens.
_CRITICAL_BATCH = 14
#: A run with a budget ends early before it exceeds these.
MOST_EPOCHS, MOST_WEIGHTS_PER_TOKEN = 40, 100
FEWEST_STEPS_IN_SUB_EPOCH, MOST_EVALUATIONS = 500, 40
#: A shorter moving average is not worth its memory.
_SHORTEST_AVERAGE = 0.04
#: The moving average's part in each model that a run may end with. The latest weights make up the rest.
ENDINGS = (1.0, 0.5, 0.0)
#: The last part of a run with a sampled softmax, which takes the whole one.
WHOLE_SOFTMAX = 0.02
#: The distinct tokens from which a model starts with their bigrams. With 257,000 it gained nothing.
ENOUGH_FOR_BIGRAMS = 1_000_000
#: A sampled softmax must save at least this share of a step's matrix products.
_WORTH_SAMPLING = 0.2


def epochs(distinct: int) -> int:
    """Without a budget: 6 for 100,000 tokens, 4 for two million, and 2 for a billion."""
    return min(8, max(1, round(4 * (distinct / 2e6) ** -0.14)))


def most_epochs(distinct: int, batch: int, has_average: bool) -> float:
    """With a budget. In more of them, a model would learn its text by heart while the rate falls."""
    if _shortest_memory(batch, has_average) > distinct / 4:  # many epochs need a memory of about a quarter of one
        return epochs(distinct)
    if has_average:
        return MOST_EPOCHS
    nearly_all_learnt = 1 + 4 * LAW.worth_of_repeats(distinct)  # 98% of what repeats can give
    return min(MOST_EPOCHS, round(nearly_all_learnt))


def best_batch(tokens: float) -> float:
    """Fitted up to four million tokens. From about a billion on, it is the rule of Bergsma et al., arXiv 2505.13738."""
    return min(1024 * (tokens / 1e6) ** 0.74, 62.7 * tokens**0.383)


def learning_rate(optimizer: str, dim: int, batch: int, tokens: float) -> float:
    """It falls with the width and with the number of steps, and rises a little with the batch."""
    if optimizer == "sgd":
        return 1.0
    by_width = 0.01 * (128 / max(dim, 64)) ** 0.8 if optimizer == "muon" else 0.004 * 128 / max(dim, 128)
    return by_width * max(1, batch / 2048) ** 0.1 * max(1, tokens / batch / 1000) ** -0.2


def weight_decay(lr: float, batch: int, weights: int, tokens: float, distinct: int, has_average: bool) -> float:
    """The weights forget in `batch / (lr * decay)` tokens. With repeats, they must do so before a sentence returns.

    Here, `weights` includes the output layer.
    """
    memory = 1.084 * tokens * (tokens / weights) ** -0.527  # arXiv 2505.13738
    if tokens > distinct:
        memory = min(memory, 1.25 * distinct * (tokens / distinct) ** -0.42 * (weights / distinct) ** -0.15)
    return batch / (lr * max(memory, _shortest_memory(batch, has_average)))


def _shortest_memory(batch: int, has_average: bool) -> int:
    """Weights that forget sooner are too noisy. A moving average takes out much of that noise."""
    return (10 if has_average else 30) * batch


def average(tokens: float, distinct: int) -> float | None:
    """The last steps learn a repeated text by heart, so the model is a mean that reaches back before them."""
    wear = max(0, tokens / distinct - 1) / LAW.worth_of_repeats(distinct)
    share = round(0.3 * wear / (wear + 4), 2)
    return share if share >= _SHORTEST_AVERAGE else None


def sampled_softmax(weights: int, dim: int, vocab_size: int) -> int:
    """The ids of a sampled softmax, or 0 where the output layer is too small a part of a step."""
    blocks = weights / dim  # as rows of the output layer
    ids = 2 ** round(math.log2(max(1024, 16 * blocks**0.5, vocab_size / 32)))
    return ids if vocab_size - ids >= _WORTH_SAMPLING * (blocks + vocab_size) else 0


def epoch_split(corpus: CorpusSize, tokens: float, batch: int) -> int:
    sub_epoch = max(FEWEST_STEPS_IN_SUB_EPOCH * batch, tokens / MOST_EVALUATIONS)
    return max(1, min(corpus.sentences, int(corpus.tokens / sub_epoch)))


def vocab_size(text_bytes: float, alphabet: int) -> int:
    """4,000 pieces for 5 MB, and twice as many for 16 times the text. At least half are more than a character."""
    for_text = 2 + round(math.log2(text_bytes / 5e6) / 4)
    for_alphabet = math.ceil(math.log2(2 * alphabet / 1000))
    return 1000 * 2 ** max(0, min(5, for_text), for_alphabet)
