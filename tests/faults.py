"""Faults and probes that a test sets up inside one rank, before its command starts."""

import hashlib
import itertools
import json
import os
import resource
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from hvdlm.assembly import builder, memory
from hvdlm.assembly.own_code import OwnCode
from hvdlm.checkpoint import format
from hvdlm.cluster import hosts
from hvdlm.cluster.communicator import Communicator
from hvdlm.data import batches, readahead
from hvdlm.data.corpus import Corpus
from hvdlm.job import start
from hvdlm.model.transformer import Block
from hvdlm.planning import timing
from hvdlm.reporting.metrics import Metrics
from hvdlm.sync import link
from hvdlm.training import clock, stopping
from hvdlm.training.backprop import Backprop
from hvdlm.training.evaluation import EvaluationHook
from hvdlm.training.trainer import Trainer


def _before_pass(action):
    original, count = Backprop.__call__, itertools.count(1)
    Backprop.__call__ = lambda self, packed, scale: original(self, packed, action(next(count), scale))


def nan(first, last):
    """Non-finite gradients in these passes."""
    _before_pass(lambda number, scale: scale * torch.nan if first <= number <= last else scale)


def slow(at, seconds):
    _before_pass(lambda number, scale: time.sleep(seconds * (number == at)) or scale)


def slow_by_token(seconds):
    original = Backprop.__call__
    Backprop.__call__ = lambda self, packed, scale: time.sleep(seconds * len(packed)) or original(self, packed, scale)


def simulated_time(begins, step_seconds, later_step_seconds=None, from_step=2, stall=None):
    """For the clock of a budget, only steps and evaluations take time. The job `begins` at that Unix time.

    A `stall` has a step, whether it strikes that step's evaluation, and its seconds. A sampled softmax divides a
    step's time by four.
    """
    now, step, evaluate, init = [begins], Trainer.step, EvaluationHook._evaluate, clock.Clock.__init__
    clock.time = stopping.time = SimpleNamespace(time=lambda: now[0], monotonic=lambda: now[0])

    def taking(steps, trainer, result, evaluates=False):
        if trainer.state.course:  # and not one that is only timed
            is_later = later_step_seconds and trainer.state.step >= from_step
            now[0] += steps * (later_step_seconds if is_later else step_seconds)
            if stall and stall[:2] == (trainer.state.step, evaluates):
                now[0] += stall[2]
            Path("elapsed").write_text(str(now[0] - begins))
        return result

    Trainer.step = lambda self, *arguments: taking(0.25 if self.backprop.sampled else 1, self, step(self, *arguments))
    EvaluationHook._evaluate = lambda self, trainer, *part: taking(2, trainer, evaluate(self, trainer, *part), True)
    clock.Clock.__init__ = lambda self, *arguments: init(self, *arguments[:-1], begins)


def decisions(steps_left):
    """Whatever the time is, the clock finds that so many steps are left, after each step that is a key."""
    bend = clock.Clock._bend

    def after_step(self, number, step):
        if number in steps_left and step.done < 1:
            self._bend(number, step.epochs[1], None)
            self._follow_length()

    clock.Clock._bend = lambda self, number, epochs, _: bend(self, number, epochs, steps_left[number])
    clock.Clock.after_step = after_step


def slow_check(seconds):
    """As for a large corpus."""
    original = Corpus.verify
    readahead._AT_ONCE = 0
    Corpus.verify = lambda self: time.sleep(seconds) or original(self)


def _die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def killed_in_pass(at):
    _before_pass(lambda number, scale: _die() if number == at else scale)


def killed_while_starting():
    Backprop.__init__ = _die


def killed_in_evaluation():
    Corpus.blocks = _die


def huge_allocation():
    _before_pass(lambda number, scale: torch.empty(1 << 50))


def small_host(size):
    memory.memory_limit = lambda: size


def known_machine(per_step, per_token, latency, mbit):
    """For the timings, only steps and sums take time, and a millisecond passes whenever the clock is read."""
    now, step, start_sum = [0.0], Trainer.step, Communicator.start_sum

    def passed(seconds=0.001):
        now[0] += seconds
        return now[0]

    def timed_step(self, work, lr):
        passed(per_step + per_token * sum(len(packed) - packed.padding for packed in work.passes))
        return step(self, work, lr)

    def timed_sum(self, tensor, *rest, **options):
        if self.size > 1:
            passed(latency + 8e-6 * tensor.nbytes / mbit)
        return start_sum(self, tensor, *rest, **options)

    Trainer.step, Communicator.start_sum = timed_step, timed_sum
    timing.time = link.time = SimpleNamespace(perf_counter=passed, thread_time=passed)


def file_size_limit(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def open_file_limit(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def records_on_a_full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    records, (usual, most) = Metrics(Path("run"), 0, tensorboard=False), resource.getrlimit(resource.RLIMIT_FSIZE)
    for step, limit in enumerate([usual, 400, 400, usual], 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most))
        records.write({"event": "step", "step": step, "note": "x" * 250})
    os._exit(0)


def overwriting(path, at):
    def overwrite(number, scale):
        if number == at:
            time.sleep(0.2)  # until the next steps are prefetched
            with open(path, "r+b") as file:
                file.write(bytes(os.path.getsize(path)))
        return scale

    _before_pass(overwrite)


def killed_while_saving(step):
    original = format.manifest_checksum

    def checksum(manifest):  # the tensors are written, and the directory is not yet renamed
        if manifest["step"] >= step:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(manifest)

    format.manifest_checksum = checksum


def terminated_while_leaving():
    """The launcher's SIGTERM comes when training is over, and before the last message."""
    original = start.connect

    @contextmanager
    def connect(*arguments):
        with original(*arguments) as cluster:
            try:
                yield cluster
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

    start.connect = connect


def trace(path):
    """Write down the sentences that this rank gathers, and its weights and rate after each step."""
    gather = batches.gather

    def note(**fields):
        with open(path, "a") as file:
            file.write(json.dumps(fields) + "\n")

    def traced_gather(windows, *rest):
        note(starts=windows["start"].tolist())
        return gather(windows, *rest)

    class Traced(Trainer):
        def after_step(self, batch, event):
            weights, state = (
                digest(self.backprop.model.parameters()),
                digest(e.tensor for e in self.checkpointer.tensors.entries),
            )
            note(step=event.step, lr=event.lr, weights=weights, state=state, threads=torch.get_num_threads())
            super().after_step(batch, event)

    batches.gather = traced_gather
    builder.Trainer = Traced


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().float().numpy().tobytes() for tensor in tensors)).hexdigest()


def read_trace(path):
    """The starts of each batch, and the notes of each step."""
    notes = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return [note["starts"] for note in notes if "starts" in note], [note for note in notes if "step" in note]


if __name__ == "__main__":  # a rank under a launcher: FUNCTION [ARGUMENT ...] -- WORD ...
    from hvdlm.cli.train import main

    name, *arguments = sys.argv[1 : sys.argv.index("--")]
    globals()[name](*(argument.format(rank=os.environ.get("HOROVOD_RANK")) for argument in arguments))
    sys.exit(main(sys.argv[sys.argv.index("--") + 1 :]))


def at_one_path():
    """As on machines with one host name, which each have the run at the same path of their own disk."""
    resolve = Path.resolve
    Path.resolve = lambda self, **options: Path("/same/run") if self == Path("run") else resolve(self, **options)


def on_another_host():
    hosts.machine_id = lambda: "another"


class Gated(Block):
    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.gate = nn.Linear(config.dim, config.dim)

    def forward(self, x, context):
        return super().forward(x + self.gain * self.gate(x).sigmoid() * x, context)


def own_block():
    """For the command, and not `fit`, so that errors end a rank as they do without a block."""
    start.Job = partial(start.Job, code=OwnCode(Gated))
