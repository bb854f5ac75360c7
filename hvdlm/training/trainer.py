"""The training loop. Every rank runs it, and every branch in it depends only on what all ranks know."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdlm.checkpoint.format import Contents
from hvdlm.checkpoint.state import State
from hvdlm.cluster.communicator import shared
from hvdlm.cluster.connect import Cluster
from hvdlm.data.batches import batches_of, prefetch
from hvdlm.data.order import Order, Position, Step
from hvdlm.data.permutation import derive
from hvdlm.data.readahead import memory_limit, read_ahead
from hvdlm.errors import RunError
from hvdlm.optim.average import MovingAverage
from hvdlm.optim.flat import FlatParameters
from hvdlm.optim.optimizer import Optimizer
from hvdlm.optim.schedule import cools_down_soon, learning_rate, newbob
from hvdlm.reporting import summary
from hvdlm.reporting.choice import make_reports
from hvdlm.reporting.meter import Meter, peak_rate
from hvdlm.reporting.metrics import Record
from hvdlm.reporting.report import Report, StepDone
from hvdlm.runs import transfer
from hvdlm.runs.directory import RunDirectory
from hvdlm.sync.base import Share, Wishes
from hvdlm.sync.choice import make_sync
from hvdlm.sync.news import News, Request
from hvdlm.training.arithmetic import agree_on_arithmetic
from hvdlm.training.backprop import Backprop
from hvdlm.training.balance import Balance
from hvdlm.training.evaluate import evaluate, start_record, sub_epoch_record
from hvdlm.training.memory import fit_passes, require_room
from hvdlm.training.packed import Packed
from hvdlm.training.plan import Plan
from hvdlm.training.stopping import Ending, ending_of


@dataclass(frozen=True)
class Work:
    """A step, with this rank's share of it ready to run."""

    step: Step
    share: Share
    passes: list[Packed]


@dataclass(frozen=True)
class _Place:
    step: int
    position: Position


class Trainer:
    """Only ranks that keep a run directory get `run_dir`."""

    def __init__(self, plan: Plan, cluster: Cluster, run_dir: RunDirectory | None, wishes: Wishes) -> None:
        config, corpora, comm, device = plan.config, plan.corpora, cluster.comm, cluster.device
        assert corpora
        self.config = config
        self.state = plan.state
        self._comm = comm
        self._corpora = corpora
        self._run_dir = run_dir
        self._reports: list[Report] = []
        #: From the step whose weights all ranks last agreed on, to the latest.
        self._places = [_Place(self.state.step, self.state.position)]
        #: A lost rank may have cut an evaluation or a save short.
        self._pauses_first = plan.from_memory or self.state.owes_record
        self._arithmetic = arithmetic = agree_on_arithmetic(config, device, self.state.cpu, comm)
        with comm.together():
            self._order = Order.of(config, corpora.train, corpora.weights)
            self._balance = Balance(config.sync, comm)
            self._verified = read_ahead(
                corpora.train, corpora.dev, cluster.leads_host, memory_limit(), not self.state.step
            )
            require_room(config, corpora.vocab_size, device, comm.size)
            self.model = plan.make_model(corpora.vocab_size, device, comm.rank)
        self._flat = FlatParameters(self.model)
        comm.broadcast([self._flat.weights], "weights", plan.root)
        self._average = MovingAverage(self._flat, config.optim.average)

        first = next(self._steps(), None)
        lengths = first.windows["length"] if first else None
        fraction = self._balance.fraction(0)
        with comm.together():
            self._passes = fit_passes(self.model, config.train, arithmetic, fraction, cluster.ranks_on_device)
        self._backprop = Backprop(self.model, self._passes, arithmetic, fraction, lengths)
        self._sync = make_sync(config, comm, self._flat, wishes, cluster.regroups)
        self._optimizer = Optimizer(
            self._flat, config.optim, self._sync.scope, arithmetic.scale_loss, arithmetic.muon_dtype
        )
        plan.restore(comm, self.tensors)
        self._meter = Meter(comm, device, peak_rate(cluster.device_names, self.model.flops_per_token))

    def run(self) -> Ending:
        """Train until the run is finished or stopped."""
        with ExitStack() as stack:
            stack.callback(self._sync.close)
            self._begin(stack)
            if self.config.init_from and self._corpora.dev and not self.state.step:
                self._evaluate_start()
            if self._pauses_first and (ending := self._pause(News())):
                return ending
            feed = stack.enter_context(closing(prefetch(self.feed())))
            for work in self._meter.timed(feed):
                lr = learning_rate(self.config.optim, work.step.progress, self.state.lr_factor)
                news = self.step(work, lr)
                at_limit = self.state.step == self.config.train.stop_after_steps
                if not self.state.stable_step and cools_down_soon(
                    self.config.optim, work.step.progress, work.step.done
                ):
                    self.state.stable_step = self.state.step
                    news.requests.add(Request.CHECKPOINT)
                pausing = work.step.ends_sub_epoch or at_limit or bool(news.requests)
                if pausing:
                    news.add(self._sync.settle())
                self.account(work, StepDone(self.state.step, lr, work.step.done, news, pausing))
                if pausing and (ending := self._pause(news)):
                    return ending
        return Ending.FINISHED

    def _steps(self) -> Iterator[Step]:
        """Each is the same on any number of ranks."""
        return self._order.steps(self.state.position, self.config.train.batch_tokens)

    def feed(self) -> Iterator[Work]:
        """The steps to come, each divided among the ranks."""
        backprop = self._backprop
        for number, step in enumerate(self._steps(), self.state.step + 1):
            backprop.expect(self._balance.fraction(number))
            weights = self._balance.weights(number)
            batches = batches_of(step, self._corpora.train, self._comm.rank, weights, backprop.capacity)
            self._corpora.check_unchanged()  # what was read is sound
            tokens = sum(len(batch.inputs) for batch in batches)
            sentences = sum(batch.sentences for batch in batches)
            yield Work(step, Share(number, tokens, sentences, step.tokens), [backprop.pack(batch) for batch in batches])
            self._corpora.check_unchanged()  # and so is what will be
            if self._verified.done():
                self._verified.result()  # raises if a corpus is damaged

    def step(self, work: Work, lr: float) -> News:
        sync, optimizer, share = self._sync, self._optimizer, work.share
        if self.config.model.dropout:  # derived and not stored, so a resumed run draws what an undisturbed one would
            torch.manual_seed(derive("dropout", self.config.seed, share.step, self._comm.rank))

        optimizer.zero_grad()
        scale = optimizer.loss_scale / sync.divisor(share)
        loss = scale.new_zeros((), dtype=torch.float64)
        for packed in work.passes:
            if packed is work.passes[-1]:
                sync.before_last_pass()  # grad: buckets leave during this backward pass
            loss += self._backprop(packed, scale)  # forward and backward

        gradient = sync.after_backward(share, loss)  # grad: the sum over all ranks
        applied = optimizer.step(lr, gradient.loss, gradient.norm, sync.after_stage) if gradient else None
        news = sync.after_step(applied)  # param: an average, now and then
        self._average.update(share.step)

        self.state.step = share.step
        self.state.position = work.step.after
        self.state.lr = lr
        return news

    def account(self, work: Work, event: StepDone) -> None:
        news, share = event.news, work.share
        news.totals.add(self._meter.lap(share, padding=sum(packed.padding for packed in work.passes)))
        self.state.totals.add(news.totals)
        for report in self._reports:
            report.step(event)
        if (news.failing or 0) >= self.config.train.max_skipped_steps:
            raise self._diverged(f"{news.failing} steps in a row had a non-finite loss or gradient")
        self._balance.observe(share.step, share.tokens, self._meter.busy_seconds)
        self._places.append(_Place(self.state.step, self.state.position))
        del self._places[: -1 - self._sync.steps_apart]
        if news.failing is not None:  # the ranks have just exchanged
            self._balance.compare(share.step, self._backprop.compiled)

    def _begin(self, stack: ExitStack) -> None:
        config, state = self.config, self.state
        with self._comm.together():
            if self._run_dir:
                self._run_dir.begin(config, state, self.model.parameter_count)
                code = "compiled" if self._backprop.compiled else "not compiled"
                summary.describe_model(config, self.model, f"{self._arithmetic}, {code}")
                summary.describe_sync(config.sync, self._comm.size, self._sync.scope)
                summary.describe_data(config, self._order, self._corpora.weights)
                done = self._order.done(state.position)
                for report in make_reports(config, self._run_dir.path, self._meter, state.step, done):
                    self._reports.append(stack.enter_context(closing(report)))
        self._meter.restart()

    def _pause(self, news: News) -> Ending | None:
        """Evaluate if a sub-epoch is over, and save. Returns why to stop, if there is a reason."""
        evaluates = self.state.owes_record
        if evaluates:
            self._end_sub_epoch()
        ending = ending_of(news.requests, self.state, self.config)
        # Amid non-finite steps the weights are suspect, and must not push good checkpoints out.
        is_stable = self.state.step == self.state.stable_step
        if ending or evaluates or is_stable or not news.failing or Request.SAVE_FAILED in news.requests:
            self._save(wait=ending is not None)
        self._meter.restart()
        return ending

    def _evaluate(self) -> list[Record]:
        with self._average.in_the_model():
            return evaluate(self.model, self._corpora, self._comm, self._arithmetic.dtype, self._passes.pass_cap)

    def _evaluate_start(self) -> None:
        record = start_record(self._evaluate())
        self.state.start_ppl = record["dev_ppl"]
        for report in self._reports:
            report.start(record)
        self._save(wait=False)  # so that the start competes as the best
        self._meter.restart()

    def _end_sub_epoch(self) -> None:
        config, state, comm = self.config, self.state, self._comm
        is_last = state.position.sub_epoch == self._order.sub_epochs
        with comm.together():
            if is_last:
                self._verified.result()  # a run on a damaged corpus must not count as finished
        dev = self._evaluate()
        if not all(math.isfinite(result["ppl"]) for result in dev):
            raise self._diverged("the dev perplexity is not finite")
        record = sub_epoch_record(state, config.data.epoch_split, comm, dev)
        state.close_sub_epoch(record)
        if is_last and not any(earlier["tokens"] for earlier in state.records):
            raise self._diverged("no step had a finite loss and gradient")
        if record["tokens"]:  # a sub-epoch of skipped steps is no plateau
            state.lr_factor = newbob(config.optim, state.lr_factor, state.dev_ppls)
        with comm.together():
            if self._run_dir:
                self._run_dir.check_still_ours()
            for report in self._reports:
                report.sub_epoch(record)

    @property
    def tensors(self) -> State:
        """What a checkpoint holds besides the weights."""
        return State.joined([self._optimizer.state, self._sync.state, self._average.state])

    def _contents(self, flat_weights: Tensor, training: dict[str, Tensor]) -> Contents:
        state, weights = self.state, self._flat.views(self._average.model_for(flat_weights))
        return Contents(
            self.config, self._corpora.tokenizer, weights, state.step, state.dev_ppl, state.to_json(), training
        )

    def _save(self, wait: bool) -> None:
        training = transfer.collect(self._comm, self.tensors, keep=self._run_dir is not None)
        with self._comm.together():
            if self._run_dir:
                if not self._flat.weights.sum().isfinite():
                    raise self._diverged("the weights are not finite")
                self._run_dir.save(self._contents(self._flat.weights, training), wait)

    def whole_state(self) -> Contents:
        """In host memory, after `run` has returned. All ranks call it."""
        training = transfer.collect(self._comm, self.tensors, keep=True)
        return self._contents(self._flat.weights, training).on_cpu()

    def last_whole_step(self) -> Contents | None:
        """In host memory, after a rank was lost. None if this rank alone does not have it."""
        agreed = self._sync.last_agreed()
        place = self._places[0]
        if not agreed or not place.step or not agreed.weights.sum().isfinite():
            return None
        self.state.totals.add(agreed.unreported.totals)
        self.state.step = place.step
        self.state.position = place.position
        if (self.state.stable_step or 0) > place.step:
            self.state.stable_step = None
        training = {held.name: held.tensor for held in self.tensors.held}
        return self._contents(agreed.weights, training).on_cpu()

    def _diverged(self, what: str) -> RunError:
        return shared(
            RunError(
                f"training diverged at step {self.state.step}: {what}. Earlier checkpoints are whole; "
                "run the same command with a lower optim.lr (on fp16, also try train.precision=fp32)"
            )
        )
