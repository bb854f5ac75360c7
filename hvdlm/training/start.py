"""One start of a job, from the user's settings to its last message. `_start` has the order of things."""

import logging
import shlex
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from hvdlm import overrides
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import WEIGHTS, Checkpoint
from hvdlm.checkpoint.models import load_weights
from hvdlm.cluster.communicator import Communicator
from hvdlm.cluster.connect import Cluster, connect
from hvdlm.cluster.launch import detect
from hvdlm.config import Config
from hvdlm.data.permutation import derive
from hvdlm.errors import UserError
from hvdlm.model.transformer import Transformer, blank_model, new_model
from hvdlm.optim.average import MovingAverage
from hvdlm.optim.flat import FlatParameters
from hvdlm.optim.optimizer import Optimizer
from hvdlm.reporting import summary
from hvdlm.reporting.choice import make_reports
from hvdlm.reporting.meter import Meter, peak_rate
from hvdlm.runs import disks, lengthening
from hvdlm.runs.catalog import Catalog, Origin
from hvdlm.runs.directory import RunDirectory
from hvdlm.runs.stored import read_stored, timeout_for_joining
from hvdlm.settings import Machine, Stored, resolve
from hvdlm.sync.base import StopRequests
from hvdlm.sync.choice import make_sync
from hvdlm.training.arithmetic import agree_on_arithmetic, agree_on_cpu
from hvdlm.training.backprop import Backprop
from hvdlm.training.checkpointer import Checkpointer
from hvdlm.training.corpora import Corpora, open_corpora
from hvdlm.training.elastic import Elasticity
from hvdlm.training.feed import Feed
from hvdlm.training.job import Job, OwnCode
from hvdlm.training.memory import fit_passes, require_room
from hvdlm.training.stopping import Ending, Watch, deadline, ending_of, say_farewell, say_nothing_to_do
from hvdlm.training.teachers import load_teachers
from hvdlm.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(job: Job) -> Ending:
    """Join the other ranks, then train or resume."""
    backend, timeout = overrides.build(job.given).sync.backend, timeout_for_joining(job.given)
    elasticity = Elasticity(detect(job.env), job.signals)
    with ExitStack() as lasting:

        def join_and_train() -> Ending:
            with connect(job.env, backend, timeout) as cluster, _memory_advice(), ExitStack() as stack:
                lasting.enter_context(job.signals.caught_while_training())
                return _start(job, cluster, elasticity, stack)

        return elasticity.repeat(join_and_train)


def _start(job: Job, cluster: Cluster, elasticity: Elasticity, stack: ExitStack) -> Ending:
    """All ranks call it. A refusal comes on all of them, and leaves the run directory as it was."""
    comm, path = cluster.comm, overrides.build(job.given).run_path
    run_dir = _claim(cluster, path, stack, comm.rank == 0)
    catalog = Catalog(comm, path, elasticity.memory)
    config, origin = _resolve(job, comm, path, catalog, elasticity.machine(comm))
    state = origin.state
    comm.set_timeout(config.sync.timeout_seconds)
    if config.checkpoint.every_host is True:
        run_dir = _claim(cluster, path, stack, disks.leads_disk(comm, path) and not run_dir) or run_dir

    # A run with nothing to do needs no corpus, but one that is named is still checked.
    ending = None if catalog.has_memory or state.needs_evaluation else ending_of((), state, config)
    names_data = any(comm.gather_json(bool(job.given.keys() & {"data.train", "data.dev"}), "names_data"))
    if names_data or not ending:
        corpora = open_corpora(config, comm, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdlm-"))))
        origin = with_corpora(origin, config, corpora, comm)
    if ending:
        _bring_up_to_date(comm, run_dir, catalog, config, origin)
        if run_dir:
            say_nothing_to_do(ending, config, state)
        return ending

    if cluster.leads_host:
        cluster.introduce()
    watch = Watch(job.signals, run_dir, deadline(config.train.max_minutes, job.started, job.env))
    with _settings_noted(comm, run_dir, config, origin):
        trainer = build_trainer(
            config, origin, corpora, cluster, job.code, run_dir, lambda: watch.requests() | elasticity.requests(comm)
        )
    stack.callback(trainer.sync.close)
    with comm.together():
        if run_dir:
            _begin(trainer, run_dir, job.code, stack)
    catalog.share_out(config, state, keeps_run=run_dir is not None, with_newest=False)

    ending = elasticity.run(trainer, catalog.has_memory)
    if run_dir and ending in (Ending.STOP_FILE, Ending.FINISHED):
        run_dir.remove_stop_file()
    if cluster.leads_host:
        say_farewell(ending, config, state, comm.remedy)
    return ending


def _resolve(job: Job, comm: Communicator, path: Path, catalog: Catalog, machine: Machine) -> tuple[Config, Origin]:
    """The config of this start, and the state that it goes on from."""
    newest, stored = catalog.newest(), Stored()
    with comm.together():
        if comm.rank == newest.root:
            stored = read_stored(path, newest.config, newest.state, job.given)
    stored = comm.broadcast_record(stored, "stored", newest.root)
    with comm.together():
        resolved = resolve(job.given, stored, machine)
        job.code.require_for(resolved.config)
    config = resolved.config
    if newest.source:
        summary.describe_changes(config, stored)

    origin = lengthening.starting_point(catalog, newest, config)
    state = origin.state
    state.id = state.id or comm.broadcast_json(uuid.uuid4().hex, "id")
    state.asked, state.starts = resolved.asked, stored.starts + 1
    if config.optim.schedule != "newbob":
        state.lr_factor = 1.0
    return config, origin


def with_corpora(origin: Origin, config: Config, corpora: Corpora, comm: Communicator) -> Origin:
    """Check the corpora against the run, or against the model that a new run fine-tunes."""
    if not origin.config:
        origin.state.cpu = agree_on_cpu(config, corpora.epoch_tokens, comm)
    with comm.together():
        if not origin.config and config.init_from and comm.rank == origin.root:
            origin = replace(origin, source=store.find(config.init_from))
        if origin.source:
            owner = config.run_dir if origin.config else str(config.init_from)
            corpora.require_tokenizer(owner, origin.source.tokenizer())
    if config.model.family == "plus" and not origin.config:
        origin.state.seen_by_table = _seen_by_table(config, origin, corpora, comm)
    with comm.together():
        corpora.enter_into(origin.state, config.run_dir)
    return origin


def _seen_by_table(config: Config, origin: Origin, corpora: Corpora, comm: Communicator) -> list[str]:
    if config.learns_table:
        return [corpus.fingerprint for corpus in corpora.train]
    tuned = origin.source.run_summary if isinstance(origin.source, Checkpoint) else {}
    seen: list[str] = comm.broadcast_json(tuned.get("seen_by_table", []), "seen_by_table", origin.root)
    with comm.together():
        corpora.require_new_to(str(config.init_from), seen)
    return seen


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
        model = _build_model(config, corpora.vocab_size, origin, code, cluster)
    if model.ngrams:
        model.ngrams.requires_grad_(config.learns_table)
    flat = _distribute(model, comm, origin.root)

    teachers = load_teachers(config, state, corpora.tokenizer, code.block, cluster)
    backprop = Backprop(model, config.train, arithmetic, code.loss, teachers)
    with comm.together():
        fit_passes(backprop, config.train, feed.balance.fraction(0), cluster.ranks_on_device)
    backprop.speed_up(feed.balance.fraction(0), feed.first_lengths())

    average = MovingAverage(flat, config.optim.average)
    sync = make_sync(config, comm, flat, lambda: requests() | feed.requests())
    optimizer = Optimizer(flat, config.optim, sync.scope, arithmetic.scale_loss, arithmetic.muon_dtype)
    checkpointer = Checkpointer(cluster, run_dir, config, corpora.tokenizer, state, model, optimizer, sync, average)
    checkpointer.restore(origin)
    meter = Meter(comm, device, peak_rate(cluster.device_names, model.flops_per_token))
    return Trainer(config, state, comm, feed, backprop, optimizer, sync, average, checkpointer, meter)


def _build_model(config: Config, vocab_size: int, origin: Origin, code: OwnCode, cluster: Cluster) -> Transformer:
    """Only the root's has the right weights."""
    seed = derive("weights", config.seed)
    if cluster.comm.rank == origin.root and not origin.source:
        return new_model(config.model, vocab_size, seed, code.block).to(cluster.device)
    model = blank_model(config.model, vocab_size, seed, code.block, cluster.device)
    if source := origin.source:
        log.info("%s %s, step %d", "Resuming from" if origin.config else "Fine-tuning", source.path, source.step)
        is_new_block = source.config.model.block != config.model.block
        load_weights(model, source.tensors(WEIGHTS), str(source.path), may_add=is_new_block)
    return model


def _distribute(model: Transformer, comm: Communicator, root: int) -> FlatParameters:
    """Flatten the trainable weights, and give every rank the root's."""
    flat = FlatParameters(model)
    others = [tensor for name, tensor in model.state_dict().items() if name not in flat.named]
    comm.broadcast([flat.weights, *(tensor.view(-1).view(torch.uint8) for tensor in others)], "weights", root)
    return flat


def _claim(cluster: Cluster, path: Path, stack: ExitStack, mine: bool) -> RunDirectory | None:
    run_dir = None
    with cluster.comm.together():
        if mine:
            run_dir = stack.enter_context(closing(RunDirectory(path, cluster.job)))
    return run_dir


@contextmanager
def _settings_noted(comm: Communicator, run_dir: RunDirectory | None, config: Config, origin: Origin) -> Iterator[None]:
    """From here on, `run_dir` alone resumes with this start's settings, unless they are refused after all."""
    with comm.together():
        if run_dir:
            run_dir.note_settings(config, origin.state)
    just_the_run = shlex.quote(f"run_dir={config.run_dir}")
    comm.remedy = f"run the same command again, or with just {just_the_run}, to resume"
    try:
        yield
    except UserError:
        if run_dir:
            run_dir.withdraw_settings()
        raise


def _begin(trainer: Trainer, run_dir: RunDirectory, code: OwnCode, stack: ExitStack) -> None:
    """On the ranks that keep the run: make the directory ready, say what will be trained, and open the reports."""
    config, state, backprop, order = trainer.config, trainer.state, trainer.backprop, trainer.feed.order
    run_dir.begin(config, state, backprop.model.parameter_count)
    summary.describe_model(config, backprop.model, str(backprop.arithmetic), backprop.compiled)
    summary.describe_sync(config.sync, trainer.comm.size, trainer.sync.scope)
    summary.describe_data(config, order, trainer.feed.corpora.weights)
    reports = make_reports(config, run_dir.path, trainer.meter, state.step, order.done(state.position), code.callbacks)
    trainer.reports += [stack.enter_context(closing(report)) for report in reports]


def _bring_up_to_date(
    comm: Communicator, run_dir: RunDirectory | None, catalog: Catalog, config: Config, origin: Origin
) -> None:
    """A host that missed the end of the run gets it now. One that never had the run gets nothing."""
    holds_run = bool(run_dir and store.is_run(run_dir.path))
    with comm.together():
        if run_dir and holds_run:
            run_dir.go_to(config, origin.state)
    catalog.share_out(config, origin.state, keeps_run=holds_run, with_newest=True)


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            "out of memory; set train.micro_batch_tokens=auto, or a lower number than now (the result stays the "
            "same), or train.activation_checkpointing=true, and run the same command again"
        ) from error
