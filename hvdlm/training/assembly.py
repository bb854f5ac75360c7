"""Putting the parts of a trainer together."""

import logging

import torch

from hvdlm.checkpoint.format import WEIGHTS
from hvdlm.checkpoint.models import load_weights
from hvdlm.cluster.communicator import Communicator
from hvdlm.cluster.connect import Cluster
from hvdlm.config import Config
from hvdlm.data.permutation import derive
from hvdlm.model.transformer import Transformer, blank_model, new_model
from hvdlm.optim.average import MovingAverage
from hvdlm.optim.flat import FlatParameters
from hvdlm.optim.optimizer import Optimizer
from hvdlm.reporting.meter import Meter, peak_rate
from hvdlm.runs.catalog import Origin
from hvdlm.runs.directory import RunDirectory
from hvdlm.sync.base import StopRequests
from hvdlm.sync.choice import make_sync
from hvdlm.training.arithmetic import agree_on_arithmetic
from hvdlm.training.backprop import Backprop
from hvdlm.training.checkpointer import Checkpointer
from hvdlm.training.corpora import Corpora
from hvdlm.training.cuda_graph import record_step
from hvdlm.training.feed import Feed
from hvdlm.training.job import OwnCode
from hvdlm.training.memory import fit_passes, forget_trials, holding_state, require_room
from hvdlm.training.teachers import load_teachers
from hvdlm.training.trainer import Trainer

log = logging.getLogger(__name__)


def build_trainer(
    config: Config,
    origin: Origin,
    corpora: Corpora,
    cluster: Cluster,
    code: OwnCode,
    run_dir: RunDirectory | None,
    requests: StopRequests,
) -> Trainer:
    comm, device, state = cluster.comm, cluster.device, origin.state
    arithmetic = agree_on_arithmetic(config, device, state.cpu, comm)
    with comm.together():
        feed = Feed(config, corpora, state, cluster)
        require_room(config, corpora.vocab_size, device, comm.size)
        with holding_state(config, device, comm.size):
            model = _build_model(config, corpora.vocab_size, origin, code, cluster)
            flat = FlatParameters(model)
    _distribute(model, flat, comm, origin.root)

    with holding_state(config, device, comm.size):
        teachers = load_teachers(config, state, corpora.tokenizer, code.block, cluster)
        sync = make_sync(config, comm, flat, lambda: requests() | feed.requests())
    with comm.together(), holding_state(config, device, comm.size):
        average = MovingAverage(flat, config.optim.average)
        optimizer = Optimizer(flat, config.optim, sync.scope, arithmetic.scale_loss, arithmetic.muon_dtype)
    checkpointer = Checkpointer(cluster, run_dir, config, corpora.tokenizer, state, model, optimizer, sync, average)
    checkpointer.restore(origin)

    backprop = Backprop(model, config.train, arithmetic, code.loss, teachers)
    with comm.together():
        fit_passes(config, backprop, optimizer, sync, feed, cluster.ranks_on_device)
    forget_trials(device)
    fraction = feed.balance.fraction(0)
    backprop.speed_up(fraction, feed.first_lengths())
    recorded = record_step(config, backprop, optimizer, sync, fraction)
    forget_trials(device)

    meter = Meter(comm, device, peak_rate(cluster.device_names, model.flops_per_token))
    return Trainer(config, state, comm, feed, backprop, optimizer, sync, average, checkpointer, meter, recorded)


def _build_model(config: Config, vocab_size: int, origin: Origin, code: OwnCode, cluster: Cluster) -> Transformer:
    """Only the root's has the right weights."""
    seed = derive("weights", config.seed)
    if cluster.comm.rank == origin.root and not origin.source:
        model = new_model(config.model, vocab_size, seed, code.block).to(cluster.device)
    else:
        model = blank_model(config.model, vocab_size, seed, code.block, cluster.device)
    if source := origin.source:
        log.info("%s %s, step %d", "Resuming from" if origin.config else "Fine-tuning", source.path, source.step)
        is_new_block = source.config.model.block != config.model.block
        load_weights(model, source.tensors(WEIGHTS), str(source.path), may_add=is_new_block)
    if model.ngrams:
        model.ngrams.requires_grad_(config.learns_table)
    return model


def _distribute(model: Transformer, flat: FlatParameters, comm: Communicator, root: int) -> None:
    """Give every rank the root's weights."""
    others = [tensor for name, tensor in model.state_dict().items() if name not in flat.named]
    comm.broadcast([flat.weights, *(tensor.view(-1).view(torch.uint8) for tensor in others)], "weights", root)
