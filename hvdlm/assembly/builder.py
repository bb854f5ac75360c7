"""Putting the parts of a trainer together."""

from hvdlm.assembly.initialization import model_to_train, replicate, shard
from hvdlm.assembly.memory import fit_passes, holding_state, require_room, shards_weights
from hvdlm.assembly.own_code import OwnCode
from hvdlm.cluster.connect import Cluster
from hvdlm.config.schema import Config
from hvdlm.model.causality import require_causal
from hvdlm.optim.ema import EMA
from hvdlm.optim.optimizer import Optimizer
from hvdlm.reporting.meter import Meter, forget_trials, peak_rate
from hvdlm.runs.catalog import Origin
from hvdlm.runs.directory import RunDirectory
from hvdlm.sync.base import StopRequests
from hvdlm.sync.stats import Request
from hvdlm.training.backprop import Backprop
from hvdlm.training.checkpointer import Checkpointer
from hvdlm.training.clock import Clock
from hvdlm.training.corpora import Corpora
from hvdlm.training.distillation import find_teachers, load_teachers
from hvdlm.training.hooks import make_hooks
from hvdlm.training.loader import StepLoader
from hvdlm.training.mixed_precision import agree_on_precision
from hvdlm.training.sampling import sampled_softmax
from hvdlm.training.trainer import Trainer


def build_trainer(
    config: Config,
    origin: Origin,
    corpora: Corpora,
    cluster: Cluster,
    code: OwnCode,
    run_dir: RunDirectory | None,
    requests: StopRequests,
    clock: Clock | None = None,
) -> Trainer:
    comm, device, state = cluster.comm, cluster.device, origin.state
    precision = agree_on_precision(config, device, state.cpu, comm)
    taught_by = find_teachers(config, state, corpora.tokenizer, comm)
    sharded = shards_weights(config, corpora.vocab_size, precision, taught_by, cluster)
    with comm.together():
        loader = StepLoader(config, corpora, state, cluster)
        require_room(config, corpora.vocab_size, cluster, sharded)
        require_causal(code.block, config.model, device, precision.dtype)
        model = model_to_train(config, corpora.vocab_size, code.block, sharded)

    def all_requests() -> set[Request]:
        return requests() | loader.requests()

    if sharded:
        sync = shard(config, model, origin, corpora, cluster, all_requests, precision)
    else:
        sync = replicate(config, model, origin, corpora, cluster, all_requests)
    with holding_state(config, model.vocab_size, device, comm.size, sharded):
        teachers = load_teachers(config, taught_by, corpora.tokenizer, code.block, cluster)
    with comm.together(), holding_state(config, model.vocab_size, device, comm.size, sharded):
        average = EMA(sync.parameters, sync.agreed, config.optim.average, bool(clock and clock.may_average))
        sync.on_agreement = average.update
        step_tokens = config.train.batch_tokens / (comm.size if config.sync.is_local_sgd else 1)
        optimizer = Optimizer(
            sync.parameters, config.optim, sync.scope, precision.scale_loss, precision.muon_dtype, step_tokens
        )
    checkpointer = Checkpointer(cluster, run_dir, config, corpora.tokenizer, state, optimizer, sync, average)
    checkpointer.restore(origin)

    backprop = Backprop(model, config.train, precision, code.loss, teachers, sync.parameters, config.data.context)
    with comm.together():
        fit_passes(config, backprop, optimizer, sync, loader, cluster.ranks_on_device)
        backprop.sampled = sampled_softmax(config, corpora, device)  # only now, since the whole one must fit too
    forget_trials(device)

    flops = model.flops_per_token(config.train.softmax_ids(model.vocab_size))
    meter = Meter(comm, device, peak_rate(cluster.device_names, flops))
    hooks = make_hooks(clock, backprop.sampled)
    trainer = Trainer(config, state, comm, loader, backprop, optimizer, sync, average, checkpointer, meter, hooks)
    if state.step or not clock:  # a new run with a budget takes one step first
        trainer.speed_up()
    return trainer
