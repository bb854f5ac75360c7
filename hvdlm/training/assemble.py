"""Building a Job from a config: the model with its weights, the optimizer, the feed and the way of syncing."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from hvdlm.checkpoint.format import TRAINING, WEIGHTS, Checkpoint
from hvdlm.cluster.connect import Cluster
from hvdlm.config import Config
from hvdlm.data.order import Order
from hvdlm.data.permutation import derive
from hvdlm.data.readahead import memory_limit, read_ahead
from hvdlm.errors import UserError
from hvdlm.model.transformer import Transformer
from hvdlm.training.backprop import Backprop, choose_dtype
from hvdlm.training.corpora import Corpora
from hvdlm.training.feed import Feed
from hvdlm.training.job import Job
from hvdlm.training.meter import Meter
from hvdlm.training.optimizer import FlatParameters, Optimizer
from hvdlm.training.requests import Request
from hvdlm.training.state import RunState
from hvdlm.training.sync import Parts
from hvdlm.training.sync_grad import GradientSum
from hvdlm.training.sync_param import ParameterAverage


def assemble(
    config: Config,
    cluster: Cluster,
    corpora: Corpora,
    state: RunState,
    source: Checkpoint | None,
    requests: Callable[[], set[Request]],
) -> Job:
    """`source` is the checkpoint that is resumed or fine-tuned. Only rank 0 has it; the others get its tensors."""
    comm = cluster.comm
    rank_weights = config.sync.rank_weights or [1.0] * comm.size
    with comm.together():
        if len(rank_weights) != comm.size:
            raise UserError(f"sync.rank_weights has {len(rank_weights)} entries for {comm.size} ranks; give one a rank")
        split, max_len = config.data.epoch_split, config.model.max_len
        order = Order(corpora.train, corpora.weights, config.seed, config.train.epochs, split, max_len)
        verified = read_ahead(corpora.train + corpora.dev, cluster.leads_host, memory_limit())
        dtype = choose_dtype(config.train.precision, cluster.device)
        with torch.random.fork_rng(devices=[]), cluster.device:
            model = Transformer(config.model, corpora.tokenizer.ids.size)
        if source:
            model.load_state_dict(source.tensors(WEIGHTS))
        elif comm.rank == 0:
            model.initialize(derive("weights", config.seed))
    flat = FlatParameters(model)
    comm.broadcast([flat.weights], "weights")
    # Gradients that are summed must share one scale, so if one card needs it, all use it.
    optimizer = Optimizer(flat, config.optim, any(comm.gather_json(dtype == torch.float16, "fp16")))
    backprop = Backprop(model, config.train, dtype, rank_weights[comm.rank] / sum(rank_weights))
    parts = Parts(comm, flat, optimizer, backprop, requests)
    averages = config.sync.reduce_type == "param" and comm.size > 1
    sync = ParameterAverage(parts, config.sync) if averages else GradientSum(parts)
    feed = Feed(order, backprop, config.train.batch_tokens, comm.rank, rank_weights, verified)
    job = Job(config, comm, state, corpora, model, feed, sync, Meter(comm, cluster.device))
    if state.step:
        if source:
            _restore(job.training_tensors, source.tensors(TRAINING))
        comm.broadcast(list(job.training_tensors.values()), "training")
    return job


def _restore(tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Outer momentum and the loss scale exist only under some settings, and start afresh when those change."""
    for name in tensors.keys() & stored.keys():
        tensors[name].copy_(stored[name])
