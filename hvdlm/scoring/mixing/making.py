"""Making a mixture: count its corpora, fit its gates, leave out what adds too little, and store it all."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hvdlm.checkpoint.format import Checkpoint
from hvdlm.cluster.cores import usable_cores
from hvdlm.common import files
from hvdlm.common.console import activity
from hvdlm.counts.counting import count
from hvdlm.data.corpus import Corpus
from hvdlm.scoring.mixing import dev_set, folder
from hvdlm.scoring.mixing.folder import Part
from hvdlm.scoring.token_model import TokenModel
from hvdlm.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # counting alone needs neither torch nor compiled loops
    from hvdlm.scoring.mixing.fitting import Sample
    from hvdlm.scoring.mixing.mixture import Mixture

log = logging.getLogger(__name__)

#: In percent of the perplexity per word. A part that adds less is not worth its time and its space.
LEAST_GAIN = 0.3


@dataclass(frozen=True)
class Network:
    name: str
    checkpoint: Checkpoint
    model: TokenModel


@dataclass
class Outcome:
    """Of one part. Its nats are those of the dev set, by itself and with each sentence alone."""

    part: Part
    nats: float | None = None
    #: By how many percent the mixture's perplexity per word is lower with it than without it.
    gain: float | None = None
    is_kept: bool = True


@dataclass
class Report:
    outcomes: list[Outcome]
    #: Of the dev set: by sentence, and by document.
    nats: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


def _counted(name: str, corpora: Sequence[Corpus], order: int, place: Path) -> Part:
    header = count(corpora, name, order, place, usable_cores())
    pruned = f", without the contexts that occur fewer than {header.cutoff} times" if header.cutoff > 1 else ""
    log.info("%s: %s n-grams of %s tokens%s", name, f"{header.ngrams:,}", f"{header.tokens:,}", pruned)
    return Part(name, place.name, header)


def _mixture(
    place: Path, tokenizer: Tokenizer, networks: Sequence[Network], counts: list[Part], fits: bool
) -> "Mixture":
    from hvdlm.counts.kneser_ney import KneserNey
    from hvdlm.scoring.mixing.mixture import Mixture

    corpora = [KneserNey(place / part.folder, part.header) for part in counts if part.header]
    return Mixture(tokenizer, [network.model for network in networks], corpora, reads_document=fits)


def make_ngram_model(
    place: Path, tokenizer: Tokenizer, corpora: Sequence[tuple[str, Corpus]], order: int, dev: Corpus | None
) -> Report:
    """Kneser-Ney, of the corpora as one text. A dev set is only measured."""
    name = " and ".join(name for name, _ in corpora)
    part = _counted(name, [corpus for _, corpus in corpora], order, place / "counts-1")
    folder.write(place, tokenizer, [part], None, None)
    if not dev:
        return Report([Outcome(part)])
    model = _mixture(place, tokenizer, [], [part], fits=False)
    nats = -sum(float(model.log_probs(block.tokens, block.lengths).sum(dtype=float)) for block in dev.blocks())
    return Report([Outcome(part, nats)], [nats] * 2, [len(dev.tokens)] * 2)


def make_mixture(
    place: Path,
    tokenizer: Tokenizer,
    networks: Sequence[Network],
    corpora: Sequence[tuple[str, Corpus]],
    order: int,
    dev: Corpus,
    dev_name: str,
) -> Report:
    from hvdlm.checkpoint.models import copy_weights
    from hvdlm.scoring.mixing.fitting import Sample, fitted_gates

    counts = [_counted(name, [corpus], order, place / f"counts-{n}") for n, (name, corpus) in enumerate(corpora, 1)]
    mixture = _mixture(place, tokenizer, networks, counts, fits=True)
    sample = Sample.of(list(dev_set.stretches(mixture, dev, dev_name)), len(networks))
    parts = [*(Part(network.name, "") for network in networks), *counts]
    outcomes = [Outcome(part, sample.loss_alone(number)) for number, part in enumerate(parts)]
    with activity("fitting the gates"):
        nats = _leave_out_useless(sample, outcomes, dev.words + len(dev))
        kept = [number for number, outcome in enumerate(outcomes) if outcome.is_kept]
        gates = fitted_gates(sample, [*kept, len(outcomes)])

    used = [(network, outcome) for network, outcome in zip(networks, outcomes, strict=False) if outcome.is_kept]
    with activity("storing the mixture"):
        for number, (network, outcome) in enumerate(used, 1):
            outcome.part = replace(outcome.part, folder=f"network-{number}")
            copy_weights(network.checkpoint, place / outcome.part.folder)
        for outcome in outcomes[len(networks) :]:
            if not outcome.is_kept:
                files.remove(place / outcome.part.folder)
        states = {network.model.finished for network, _ in used}
        finished = False if False in states else True if True in states else None
        folder.write(place, tokenizer, [outcomes[number].part for number in kept], gates, finished)
    in_document = int(sample.in_document.sum())
    return Report(outcomes, nats, [len(sample) - in_document, in_document])


def _leave_out_useless(sample: "Sample", outcomes: list[Outcome], words: int) -> list[float]:
    """One at a time, since of two like parts neither adds much beside the other. Returns the nats of the rest."""
    from hvdlm.scoring.mixing.fitting import held_out_losses

    document = len(outcomes)
    while True:
        kept = [number for number, outcome in enumerate(outcomes) if outcome.is_kept]
        tried = kept if len(kept) > 1 else []
        choices = [[*(number for number in kept if number != without), document] for without in [None, *tried]]
        with_all, *without_each = held_out_losses(sample, choices)
        for number in kept:
            outcomes[number].gain = None
        gains = [-100 * math.expm1(min(1, (with_all - without).mean() / words)) for without in without_each]
        for number, gain in zip(tried, gains, strict=True):
            outcomes[number].gain = gain
        if not gains or min(gains) >= LEAST_GAIN:
            return with_all.tolist()
        weakest = outcomes[tried[gains.index(min(gains))]]
        weakest.is_kept = False
        log.info("%s adds %.2f%%, which is under %g%%, so it is left out", weakest.part.name, weakest.gain, LEAST_GAIN)
