"""The settings that follow from the corpus and from those that are given. No machine has a say in them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hvdlm.config.schema import Config
from hvdlm.config.sizing import rules
from hvdlm.config.sizing.rules import LAW, CorpusSize
from hvdlm.config.sizing.shapes import Shape, shapes

#: It stands in until the corpus is known. This is LibriSpeech's train-clean-100.
SOME_CORPUS = CorpusSize(tokens=1_696_243, sentences=28_539, distinct=1_696_243, vocab_size=1000)
#: Powers of two and the sizes halfway between.
BATCHES = sorted(size << doublings for size in (512, 768) for doublings in range(14))
_FEWEST_PASSAGES = 8


@dataclass(frozen=True)
class _Run:
    optimizer: str
    shape: Shape
    batch: int
    #: Of the whole run, with repeats.
    tokens: float


def defaults(stated: Config, given: Mapping[str, Any], corpus: CorpusSize) -> dict[str, Any]:
    """A value for each key that can be left out. `stated` holds the values of the `given` keys."""
    epochs = stated.train.epochs if "train.epochs" in given else usual_epochs(stated, corpus)
    tokens = max(1, epochs * corpus.tokens)
    batch = stated.train.batch_tokens if "train.batch_tokens" in given else usual_batch(stated, corpus, tokens)
    shape = _shape(stated, given, LAW.worth(tokens, corpus.distinct))

    optimizer = given.get("optim.name", "adamw" if stated.init_from else "muon")
    run = _Run(optimizer, shape, batch, tokens)
    return {
        **shape.settings,
        "model.max_len": max(stated.model.max_len, stated.data.context),
        "lora.base_dtype": "bf16" if stated.lora.rank and not stated.init_from else "fp32",  # for a plan of a shape
        "train.epochs": epochs,
        "train.batch_tokens": batch,
        "train.sampled_softmax": sampled_softmax(stated, given, shape, corpus),
        "train.bigram_start": corpus.distinct >= rules.ENOUGH_FOR_BIGRAMS and stated.suits_bigram_start,
        "data.epoch_split": rules.epoch_split(corpus, tokens, batch),
        "optim.name": optimizer,
        "optim.lr": _rate(stated, run),
        "optim.momentum": 0.9 if optimizer == "muon" else 0.0,
        **_regularisation(stated, given, corpus, run),
    }


def sampled_softmax(stated: Config, given: Mapping[str, Any], shape: Shape, corpus: CorpusSize) -> int:
    """A fine-tuning is short, and starts from a model that the whole softmax has made."""
    if "train.sampled_softmax" in given:
        return stated.train.sampled_softmax
    if stated.init_from or stated.train.needs_all_logits:
        return 0
    return rules.sampled_softmax(shape.weights(stated.model), shape.dim, corpus.vocab_size)


def regularisation(config: Config, given: Mapping[str, Any], corpus: CorpusSize) -> dict[str, Any]:
    """The weight decay and the moving average for a run of this length. Those that are `given` stay."""
    run = _Run(
        config.optim.name, Shape.of(config.model), config.train.batch_tokens, config.train.epochs * corpus.tokens
    )
    return _regularisation(config, given, corpus, run)


def _regularisation(stated: Config, given: Mapping[str, Any], corpus: CorpusSize, run: _Run) -> dict[str, Any]:
    average = average_for(stated, given, corpus, run.tokens)
    if "optim.weight_decay" in given:
        decay = stated.optim.weight_decay or 0.0
    elif run.optimizer == "sgd":
        decay = 0.0
    elif stated.init_from:  # forgetting fast would lose what the model knows
        decay = 0.1
    else:  # it follows the usual rate and not a given one, so that it stays sound when a resume changes the rate
        weights, rate = run.shape.multiplied(stated.model, corpus.vocab_size), _rate(stated, run)
        decay = _rounded(rules.weight_decay(rate, run.batch, weights, run.tokens, corpus.distinct, bool(average)))
    return {"optim.weight_decay": decay, "optim.average": average}


def _rate(stated: Config, run: _Run) -> float:
    caution = 0.1 if stated.init_from and not stated.lora.rank else 1
    return _rounded(caution * rules.learning_rate(run.optimizer, run.shape.dim, run.batch, run.tokens))


def average_for(stated: Config, given: Mapping[str, Any], corpus: CorpusSize, tokens: float) -> float | None:
    if "optim.average" in given:
        return stated.optim.average
    return rules.average(tokens, corpus.distinct) if _suits_average(stated) else None


def _suits_average(stated: Config) -> bool:
    """Fine-tunings and the recipes with SGD or newbob have rules of their own."""
    return not stated.init_from and stated.optim.name != "sgd" and stated.optim.schedule != "newbob"


def usual_epochs(stated: Config, corpus: CorpusSize) -> int:
    """Repeated lines and weights above 1 count as epochs, and a pretrained model soon learns its text by heart.

    Copies in a random order teach less than whole epochs do, so the count is rounded up.
    """
    new_share = min(1, corpus.distinct / corpus.tokens)
    return 1 if stated.init_from or corpus.is_builtin else math.ceil(new_share * rules.epochs(corpus.distinct))


def usual_batch(stated: Config, corpus: CorpusSize, tokens: float) -> int:
    """A pretrained model gains nothing from very small steps."""
    best = max(rules.best_batch(LAW.worth(tokens, corpus.distinct)), 2048 if stated.init_from else 0)
    return min(batches(stated), key=lambda batch: abs(math.log(batch / best)))


def batches(stated: Config) -> list[int]:
    """The sizes to choose from. Neighbouring sentences are alike, so a step needs several passages."""
    return [batch for batch in BATCHES if batch >= _FEWEST_PASSAGES * stated.data.context] or BATCHES[-1:]


def _shape(stated: Config, given: Mapping[str, Any], new_tokens: float) -> Shape:
    def imbalance(shape: Shape) -> float:
        return abs(LAW.imbalance(max(1, shape.weights(stated.model)), new_tokens))

    return min(shapes(stated.model, given), key=imbalance)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
