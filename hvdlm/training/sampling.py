"""`train.sampled_softmax` in a run: a draw for each step, and the whole softmax for the last part of the schedule."""

import logging

import torch

from hvdlm.config.schema import Config
from hvdlm.config.sizing.rules import WHOLE_SOFTMAX
from hvdlm.data.frequencies import id_counts, sample_of
from hvdlm.data.order import derive
from hvdlm.model.kernels.sampled import SampledSoftmax
from hvdlm.training.corpora import Corpora
from hvdlm.training.loader import LocalBatch
from hvdlm.training.trainer import Hook, Trainer

log = logging.getLogger(__name__)

#: With so many tokens for each id of the vocabulary, even a rare one is likely to be counted.
_TOKENS_PER_ID = 128


def sampled_softmax(config: Config, corpora: Corpora, device: torch.device) -> SampledSoftmax | None:
    ids = config.train.softmax_ids(corpora.vocab_size)
    if ids == corpora.vocab_size:
        return None
    sample = sample_of(corpora.train, corpora.weights, _TOKENS_PER_ID * corpora.vocab_size)
    return SampledSoftmax.of(id_counts(sample, corpora.vocab_size), ids, device)


class SamplingHook(Hook):
    """The draw depends on the seed and the step alone, so any number of ranks and any resume get the same."""

    def __init__(self, sampled: SampledSoftmax) -> None:
        self._sampled = sampled

    def before_step(self, trainer: Trainer, batch: LocalBatch) -> LocalBatch:
        if batch.step.done <= 1 - WHOLE_SOFTMAX:
            self._sampled.draw(derive("softmax", trainer.config.seed, batch.share.step))
        elif trainer.backprop.sampled:
            if trainer.comm.rank == 0:
                log.info("From step %s on, the softmax is over all ids", f"{batch.share.step:,}")
            trainer.take_whole_softmax()
        return batch
