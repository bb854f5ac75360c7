"""Kill, freeze and signal the ranks of our own jobs at seeded random moments, and check that no run is harmed.

example: python -m tools.soak --faults 50
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from hvdlm.data import builtin
from hvdlm.data.corpus import Corpus
from hvdlm.reporting import metrics

TIMEOUT = 8
SPLIT = 3
SYNCS = {
    "grad": "sync.shard_optimizer=false",
    "sharded": "sync.shard_optimizer=true",
    "param": "sync.reduce_type=param",
}
MODES = [
    *(("horovod", "sharded"), ("torch", "param"), ("torch", "sharded")),
    *(("horovod", "grad"), ("torch", "grad"), ("horovod", "param")),
]
FAULTS = ["kill", "freeze", "kill all", "SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP", "SIGTERM to launcher", "STOP file"]
_TRAINERS = {"hvdlm.train", "tools.paced"}
SETTINGS = [
    *("model.layers=1", "model.dim=32", "model.heads=2", "model.ffn_dim=64", "train.batch_tokens=512"),
    *("optim.name=adamw", "optim.lr=0.003", "sync.sync_step=5", f"data.epoch_split={SPLIT}", "log.every_steps=1"),
    *("checkpoint.every_minutes=0.003", f"sync.timeout_seconds={TIMEOUT}", "log.tensorboard=false"),
]


def workers(launcher: int) -> list[psutil.Process]:
    """The ranks among the descendants of a process that we started."""
    found = []
    for process in psutil.Process(launcher).children(recursive=True):
        with suppress(psutil.Error):
            if "python" in process.name() and _TRAINERS & set(process.cmdline()) and not process.children():
                found.append(process)
    return found


def alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    result = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                result.append(process)
    return result


def send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


class Soak:
    def __init__(self, folder: Path, seed: int, epochs: int) -> None:
        self.folder, self.random, self.epochs = folder, random.Random(seed), epochs
        train, dev = builtin.ensure(folder)
        self.corpus = Corpus(train)
        self.words = [*SETTINGS, f"data.train={train}", f"data.dev={dev}", f"train.epochs={epochs}"]
        self.faults: Counter[str] = Counter()
        self.deck: list[str] = []
        self.slowest_exit = 0.0

    def start(self, engine: str, ranks: int, words: list[str]) -> "subprocess.Popen[bytes]":
        train = [sys.executable, "-m", "hvdlm.train", *self.words, *words]
        horovodrun = [sys.executable, "-m", "horovod.runner.launch", "-np", str(ranks)]
        command = [*horovodrun, *train] if engine == "horovod" else [*train, f"--nproc={ranks}"]
        with open(self.folder / "output", "wb") as output:
            return subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, "OMP_NUM_THREADS": "1"})

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            sys.exit(f"FAILED: {problem}\n{(self.folder / 'output').read_text()[-3000:]}")

    def attempt(self, engine: str, run: Path, words: list[str], disturb: bool) -> bool:
        """One start of the job, perhaps with a fault. Returns whether the run is finished."""
        log, status = run / "train.log", self.folder / "status"
        status.unlink(missing_ok=True)
        size = log.stat().st_size if log.exists() else 0
        job = self.start(engine, self.random.choice([1, 2, 2, 3]), [*words, f"--status-file={status}"])
        while job.poll() is None and not (log.exists() and log.stat().st_size > size):
            time.sleep(0.02)
        time.sleep(self.random.uniform(0, 1.2))
        ranks = workers(job.pid) if job.poll() is None else []
        if disturb and ranks and not status.exists():
            self.deck = self.deck or self.random.sample(FAULTS, len(FAULTS))
            self.harm(fault := self.deck.pop(), job, ranks, run)
            self.faults[fault] += 1
            job.wait(60)
            self.require(fault.startswith(("kill", "freeze")) or status.exists(), f"no orderly stop after {fault}")
        else:
            self.require(job.wait(600) == 0, "an undisturbed job failed")
        return status.exists() and status.read_text().strip() == "finished"

    def harm(self, fault: str, job: "subprocess.Popen[bytes]", ranks: list[psutil.Process], run: Path) -> None:
        victim, start = self.random.choice(ranks), time.monotonic()
        if fault == "STOP file":
            (run / "STOP").touch()
        elif fault == "SIGTERM to launcher":
            job.terminate()
        else:
            numbers = {"kill": signal.SIGKILL, "kill all": signal.SIGKILL, "freeze": signal.SIGSTOP}
            send(ranks if fault == "kill all" else [victim], numbers.get(fault) or getattr(signal, fault))
        while alive([rank for rank in ranks if rank != victim or fault != "freeze"]):
            if late := time.monotonic() - start > TIMEOUT:
                send(ranks, signal.SIGKILL)
            self.require(not late, f"ranks outlived the time-out after {fault}")
            time.sleep(0.02)
        self.slowest_exit = max(self.slowest_exit, time.monotonic() - start)
        send(alive(ranks), signal.SIGKILL)

    def run(self, name: str, engine: str, sync: str, until: int) -> float:
        """Finish one run, with faults until there have been `until` in all. Returns its dev perplexity."""
        run = self.folder / name
        words = [f"run_dir={run}", SYNCS[sync]]
        while not self.attempt(engine, run, words, self.faults.total() < until):
            pass
        return self.check([record for record in metrics.read(run) if record["event"] == "sub_epoch"])

    def check(self, records: list[metrics.Record]) -> float:
        """A finished run's sub-epoch records. Returns its dev perplexity."""
        expected = list(itertools.product(range(1, self.epochs + 1), range(1, SPLIT + 1)))
        self.require([(r["epoch"], r["sub_epoch"]) for r in records] == expected, "not one record a sub-epoch")
        for first in range(0, len(records), SPLIT):
            counts = [sum(record[key] for record in records[first : first + SPLIT]) for key in ("sentences", "tokens")]
            self.require(counts == [len(self.corpus), len(self.corpus.tokens)], f"an epoch trained {counts}")
        return records[-1]["dev_ppl"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--modes", type=int, default=len(MODES), help="how many pairs of engine and way of syncing")
    parser.add_argument("--epochs", type=int, default=3, help="of each run")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hvdlm-soak-") as folder:
        soak, runs, worst = Soak(Path(folder), args.seed, args.epochs), 0, 0.0
        undisturbed = soak.run("undisturbed", "torch", "grad", 0)
        for index, (engine, sync) in enumerate(MODES[: args.modes], 1):
            while soak.faults.total() < (until := args.faults * index // args.modes):
                ppl = soak.run(f"run{(runs := runs + 1)}", engine, sync, until)
                print(
                    f"{engine}, {sync}: perplexity {ppl:.4f}, {soak.faults.total()} faults so far",
                    file=sys.stderr,
                )
                worst = max(worst, abs(ppl / undisturbed - 1) * (sync != "param"))
                soak.require(worst < 0.001, f"perplexity {ppl} against the undisturbed {undisturbed}")
        result = {"faults": soak.faults.total(), "runs": runs, "largest_grad_difference": worst}
        print(json.dumps({**result, "slowest_exit_seconds": soak.slowest_exit, "by_kind": soak.faults}))


if __name__ == "__main__":
    main()
