"""Draws settings and a fault, and checks the weights of every checkpoint against those of an undisturbed run.

usage: python -m tests.combinations [COUNT [FIRST_SEED]]

A new feature joins by adding its settings to `draw`.
"""

import errno
import json
import os
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import WEIGHTS, Checkpoint
from hvdlm.checkpoint.state import TensorState
from hvdlm.cli.train import main as train_command
from hvdlm.cluster.communicator import Communicator
from hvdlm.common.outputs import Output
from hvdlm.data import builtin
from hvdlm.data.dumping import Recipe, dump
from hvdlm.runs import transfer
from hvdlm.sync.diloco import DiLoCo
from hvdlm.text.formats import TextFormat
from hvdlm.training.cuda_graph import GraphedStep
from hvdlm.training.evaluation import EvaluationHook
from hvdlm.training.hooks import BudgetHook
from hvdlm.training.trainer import Trainer
from tests.cpu_graphs import graphs_on_a_cpu
from tests.faults import decisions, digest, own_block
from tests.support import TINY, Process, horovod_env, rank_env, records, train

PARAM = "sync.reduce_type=param sync.period_growth=null sync.sync_step=4"
SYNCS = [
    "",
    "sync.shard_optimizer=true",
    "sync.shard_weights=true",
    "sync.shard_weights=true sync.grad_bits=16",
    "sync.grad_bits=16",
    "sync.grad_bits=1",
    "sync.reduce_type=param sync.sync_step=0",
    PARAM,
    f"{PARAM} sync.overlap_steps=3",
    f"{PARAM} sync.overlap_steps=4 sync.compress_bits=2 sync.outer_momentum=0 sync.outer_stretch=true",
]
COMPILED = "train.compile=true"
#: Settings that go with all others, and the chance of each. Compiling takes as long as ten other combinations.
EXTRAS = {
    COMPILED: 0.04,
    "train.precision=fp16": 0.2,
    "model.dropout=0.1": 0.25,
    "train.activation_checkpointing=true": 0.25,
}
#: The step then goes through the wrapper for CUDA graphs, with the stand-in of cpu_graphs.py.
GRAPHS = "train.cuda_graphs=true"
OWN_BLOCK = "model.block=Gated"
BUDGET = "train.budget_minutes=10"
#: What the clock of a budget decides: the steps that are left after a step. The run ends inside its second epoch.
_STEPS_LEFT = {0: 30, 2: 7, 5: 9, 9: 4}
_MOST_FAULTS = 8


@dataclass
class Combination:
    words: list
    ranks: int
    #: Whether each rank has a disk of its own.
    apart: bool = False
    lengthened: bool = False
    horovod: bool = False

    @property
    def resumes_exactly(self):
        return not {"sync.reduce_type=param", "sync.grad_bits=1"} & set(self.words)


def draw(choose, inputs):
    """Draw a new setting last, so that each seed keeps what it has. test_combinations.py checks what they cover."""
    ranks = choose.choice([1, 2, 2, 2, 3])
    horovod = ranks > 1 and choose.random() < 0.3
    extras = [word for word, chance in EXTRAS.items() if choose.random() < chance]
    if ranks > 1 and choose.random() < 0.3:  # `auto` follows the clock, so no two runs would be alike
        extras.append(f"sync.rank_weights={choose.sample([1, 2, 5], ranks)}")

    sync = choose.choice(SYNCS).split()
    family = choose.choice(["llama", "llama", "plus"])
    starts = [[f"init_from={inputs}/{family}"], [f"init_from={inputs}/{family}", "lora.rank=2"], [], []]
    extra = f"{{path: {inputs}/extra.h5, weight: {choose.choice([0.4, 1.5 if family == 'llama' else 1])}}}"
    words = [
        *extras,
        *sync,
        choose.choice([f"data.train={inputs}/train.h5", f"data.train=[{inputs}/train.h5, {extra}]"]),
        f"data.dev={inputs}/dev.h5",
        f"data.epoch_split={choose.choice([1, 2, 3])}",
        f"optim.schedule={choose.choice(['linear', 'wsd', 'wsd', 'newbob'])}",
        f"optim.name={choose.choice(['muon', 'adamw', 'sgd'])}",
        f"checkpoint.every_host={choose.choice(['true', 'false'])}",
        f"checkpoint.keep_last={choose.choice([1, 9])}",
        f"model.family={family}",
        *choose.choice(starts),
        *choose.choice([[], [], ["data.context=96"]]),
        *choose.choice([[], [], [], [f"train.teacher=[{inputs}/llama, {inputs}/plus]"]]),
    ]
    if "sync.reduce_type=param" not in sync:  # there, a checkpoint at another time brings another average
        words += choose.choice([[], ["checkpoint.every_minutes=1e-9"]])
    words += choose.choice([[], ["optim.average=0.5"]])
    apart, lengthened = choose.random() < 0.6, choose.random() < 0.4
    learns_table = family == "plus" and not any(word.startswith("init_from") for word in words)
    if choose.random() < 0.3 and not learns_table:
        words = [word.replace("/train.h5", "/repeated.h5") for word in words]
    if choose.random() < 0.3:
        words.append(BUDGET)
    suits_graphs = not {COMPILED, BUDGET, "sync.shard_weights=true"} & set(words)  # these budgets do not compile
    if choose.random() < 0.2 and suits_graphs:
        words += [GRAPHS, "train.micro_batch_tokens=128"]
    if choose.random() < 0.25:
        words.append(OWN_BLOCK)
    if choose.random() < 0.4 and not any(word.startswith("train.teacher") for word in words):
        words.append("train.sampled_softmax=64")
    if choose.random() < 0.4 and not any(word.startswith("init_from") for word in words):
        words.append("train.bigram_start=true")
    return Combination(words, ranks, apart, lengthened, horovod)


def make_inputs(folder):
    text, _ = builtin.write_text(folder)
    lines = [line for line in text.read_text().splitlines(True) if len(line) < 100]
    tokenizer = Recipe(vocab_size=200)
    for name, part in {
        "train": lines[:130],
        "repeated": lines[:50] * 2 + lines[:30],
        "extra": lines[130:160],
        "dev": lines[160:170],
        "base": lines[170:200],
    }.items():
        (folder / name).write_text("".join("\n" * (index % 17 == 0) + line for index, line in enumerate(part)))
        _, tokenizer = dump([str(folder / name)], Output(folder / f"{name}.h5"), tokenizer, TextFormat())
    for family in ("llama", "plus"):
        words = f"model.family={family}", f"data.train={folder}/base.h5", f"run_dir={folder}/{family}"
        train(1, *TINY, *words, "log.tensorboard=false")
    return folder


def _rank(words, notes, fault):
    """Runs in a rank. It notes each collective and file operation, and the weights that belong to each step."""
    seen, file = Counter(), open(notes, "a", buffering=1)  # noqa: SIM115

    def operation(what):
        callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe(1))]
        site = " < ".join([what, *callers[1:9]])
        seen[site] += 1
        file.write(json.dumps({"site": site, "number": seen[site], "training": "run" in callers}) + "\n")
        if fault and fault[:2] == [site, seen[site]]:
            file.write(json.dumps({"struck": True}) + "\n")
            if fault[2] == "full disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.kill(os.getpid(), signal.SIGKILL)

    def on_file(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "shutil.rmtree"):
            path = Path(str(arguments[0]))
            if "run" in path.parts and not path.name.startswith((".lock", "train.log")):
                operation(event)

    start, arrive = Communicator._start, DiLoCo._arrive
    step, end, trainers = Trainer.step, EvaluationHook._choose_final_weights, []

    def note_weights(number, weights, kind="weights"):
        file.write(json.dumps({"step": number, kind: digest(weights[name] for name in sorted(weights))}) + "\n")

    def note_model(trainer, kind):
        entries = trainer.sync.parameters.trained(trainer.average.weights)
        if trainer.sync.parameters.are_sharded:
            note_weights(trainer.state.step, transfer.collect(trainer.comm, TensorState(entries), keep=True), kind)
        else:
            note_weights(trainer.state.step, {entry.name: entry.tensor for entry in entries}, kind)

    def noting_step(self, batch, lr):
        trainers.append(self)
        stats = step(self, batch, lr)
        note = {"step": batch.share.step, "position": asdict(batch.step.after), "compiled": self.backprop.compiled}
        note["graphed"] = isinstance(self.train_step, GraphedStep)
        note["follows_clock"] = any(isinstance(hook, BudgetHook) for hook in self.hooks)
        file.write(json.dumps(note) + "\n")
        if not isinstance(self.sync, DiLoCo):
            note_model(self, "weights")
        return stats

    def noting_end(self, trainer):
        results = end(self, trainer)
        note_model(trainer, "ending")
        return results

    def noting_arrival(self):
        number = self._pending.shares[-1].step
        arrive(self)
        note_weights(number, {**self.flat.views(self._agreed), **trainers[-1].average.weights})

    Communicator._start = lambda *arguments, **options: operation("collective") or start(*arguments, **options)
    Trainer.step, EvaluationHook._choose_final_weights, DiLoCo._arrive = noting_step, noting_end, noting_arrival
    decisions(_STEPS_LEFT)
    sys.addaudithook(on_file)
    if OWN_BLOCK in words:
        own_block()
    with graphs_on_a_cpu() if GRAPHS in words else nullcontext():
        return train_command(words)


class Run:
    def __init__(self, combination, folder):
        self.combination = combination
        self.folder = folder
        self.hosts = [folder / f"host{rank * combination.apart}" for rank in range(combination.ranks)]
        for host in self.hosts:
            host.mkdir(parents=True, exist_ok=True)

    def job(self, epochs, victim=None, fault=None):
        """Returns each rank's result, and its notes. A budget takes the place of the first length."""
        usual = "run_dir=run", "log.tensorboard=false", "sync.timeout_seconds=30", "train.batch_tokens=400"
        words = [*TINY, *usual, "checkpoint.every_minutes=null", *self.combination.words]
        if BUDGET in words:
            words = ["train.compile=false", "train.precision=fp32", *words]  # or a timing would choose them
        words.append("train.epochs=null" if BUDGET in words and epochs == 1 else f"train.epochs={epochs}")
        notes = [self.folder / f"notes{rank}" for rank in range(len(self.hosts))]
        for path in notes:
            path.write_text("")
        size = len(self.hosts)
        with horovod_env(size) if self.combination.horovod else nullcontext(rank_env(size)) as envs:
            ranks = [
                Process(_rank, (words, notes[rank], fault if rank == victim else None), env, self.hosts[rank])
                for rank, env in enumerate(envs)
            ]
            results = [rank.wait(600 if COMPILED in words else 120) for rank in ranks]
        return results, [list(map(json.loads, path.read_text().splitlines())) for path in notes]

    def finish(self, epochs):
        results, notes = self.job(epochs)
        for result in results:
            result.ok()
        return notes

    def checkpoints(self):
        return [Checkpoint(path) for host in set(self.hosts) for path in store.listed(host / "run")]


def weights_of(checkpoint):
    tensors = checkpoint.tensors(WEIGHTS)
    if checkpoint.config.init_from:  # then the table is frozen, and no part of the flat weights
        tensors = {name: tensor for name, tensor in tensors.items() if name != "ngrams.weight"}
    return digest(tensors[name] for name in sorted(tensors))


class Reference:
    """The undisturbed run."""

    def __init__(self, combination, folder):
        self.combination = combination
        self.folder = folder
        self.lengths = [1, 2] if combination.lengthened else [1]
        self.run = Run(combination, folder / "undisturbed")
        self.notes, self.steps, self.results = {}, {}, {}
        for epochs in self.lengths:
            self.notes[epochs] = self.run.finish(epochs)
            trained = {}
            for note in self.notes[epochs][0]:
                if "step" in note:
                    trained.setdefault(note["step"], {}).update(note)
            self.steps[epochs] = {**self.steps.get(epochs - 1, {}), **trained}
            self.results[epochs] = weights_of(store.find(self.run.hosts[0] / "run"))
            self.check_weights(self.run)
        assert self.steps[1][1]["follows_clock"] == (BUDGET in combination.words)
        # These could fall back to the plain way, and would then go untested.
        assert self.steps[1][1]["compiled"] == (COMPILED in combination.words or GRAPHS in combination.words)
        assert self.steps[1][1]["graphed"] == (GRAPHS in combination.words)
        assert (records(self.run.hosts[0] / "run")[0]["backend"] == "horovod") == combination.horovod

    def draw_fault(self, choose):
        """Each place in the code is as likely as any other, however often it is passed."""
        epochs, victim = choose.choice(self.lengths), choose.randrange(self.combination.ranks)
        operations = [note for note in self.notes[epochs][victim] if "site" in note]
        if choose.random() < 0.75:
            operations = [note for note in operations if note["training"]]
        site = choose.choice(sorted({note["site"] for note in operations}))
        number = choose.choice([note["number"] for note in operations if note["site"] == site])
        kind = choose.choice(["kill", "full disk"]) if site.startswith(("open", "os.mkdir")) else "kill"
        return epochs, victim, [site, number, kind]

    def check_weights(self, run):
        """A run's last step has two models: the step's own until it is evaluated, and then the one that was chosen."""
        for checkpoint in run.checkpoints():
            if checkpoint.step:
                expected = self.steps[checkpoint.run["asked"].get("train.epochs", 1)][checkpoint.step]
                assert checkpoint.run["position"] == expected["position"], f"{checkpoint.path} has another position"
                is_evaluated = any(record["step"] == checkpoint.step for record in checkpoint.run["records"])
                kind = "ending" if is_evaluated and "ending" in expected else "weights"
                assert weights_of(checkpoint) == expected[kind], f"{checkpoint.path} has other weights"

    def check_fault(self, struck_epochs, victim, fault):
        """Returns whether the fault struck. A background save may pass a place less often than it did before."""
        run = Run(self.combination, Path(tempfile.mkdtemp(dir=self.folder)))
        exact = self.combination.resumes_exactly
        for epochs in self.lengths:
            if epochs == struck_epochs:
                results, notes = run.job(epochs, victim, fault)
                assert not any("Traceback" in result.err for result in results), [result.err for result in results]
                self.check_weights(run)
                run.hosts = run.hosts[1:] + run.hosts[:1]  # the hosts come back in another order
            run.finish(epochs)
            if exact:
                self.check_weights(run)
        every_host = "checkpoint.every_host=true" in self.combination.words
        keepers = [host / "run" for host in run.hosts[: None if every_host else 1] if store.is_run(host / "run")]
        for kept in keepers or [host / "run" for host in run.hosts if store.is_run(host / "run")]:
            assert store.newest(kept).is_finished and not list(kept.glob("checkpoints/damaged-*"))
            assert _counts(kept) == _counts(self.run.hosts[0] / "run")
            assert not exact or weights_of(store.find(kept)) == self.results[self.lengths[-1]]
        return {"struck": True} in notes[victim]


def _counts(run_dir):
    return [(record["step"], record["sentences"], record["tokens"]) for record in records(run_dir)]


def check(seed, inputs, combination=None):
    choose = random.Random(seed)
    combination = combination or draw(choose, inputs)
    print(f"seed {seed}: {combination}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        reference = Reference(combination, Path(folder))
        for _ in range(_MOST_FAULTS):
            fault = reference.draw_fault(choose)
            print(f"seed {seed}: the fault is {fault}", flush=True)
            if reference.check_fault(*fault):
                return
    raise AssertionError(f"none of {_MOST_FAULTS} faults struck")


def main(count=300, first=0):
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        inputs = make_inputs(Path(folder))
        for seed in range(first, first + count):
            try:
                check(seed, inputs)
                outcomes["passed"] += 1
            except Exception:
                print(f"FAILED seed {seed}\n{traceback.format_exc()}", flush=True)
                outcomes["failed"] += 1
    print(dict(outcomes))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(Path(__file__).parents[1]))
    from tests import combinations  # so that the ranks find their function under this name

    sys.exit(combinations.main(*map(int, sys.argv[1:])))
