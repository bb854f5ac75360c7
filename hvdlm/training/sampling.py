"""`train.sampled_softmax` in a run: a draw for each step, and the whole softmax for the last part of the schedule."""

import logging

import torch

from hvdlm.config.schema import Config
from hvdlm.config.sizing.rules import WHOLE_SOFTMAX
from hvdlm.data.frequencies import id_counts
from hvdlm.data.order import derive
from hvdlm.model.kernels.sampled import SampledSoftmax
from hvdlm.training.corpora import Corpora
from hvdlm.training.loader import LocalBatch
from hvdlm.training.trainer import Hook, Trainer

log = logging.getLogger(__name__)


def sampled_softmax(config: Config, corpora: Corpora, device: torch.device) -> SampledSoftmax | None:
    ids = config.train.softmax_ids(corpora.vocab_size)
    if ids == corpora.vocab_size:
        return None
    return SampledSoftmax.of(id_counts(corpora.train, corpora.weights, corpora.vocab_size), ids, device)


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
            trainer.backprop.sampled = None
            trainer.renew_graphs()
        return batch
