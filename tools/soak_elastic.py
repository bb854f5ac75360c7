"""Have the hosts of an elastic job die, freeze, leave and join, and check that its run finishes unharmed. Needs root.

example: python -m tools.soak_elastic horovod --faults 50
"""

import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tools.bench.common import parser
from tools.elastic_jobs import NAMES, ElasticJob, elastic_job
from tools.soak import SYNCS, Soak

FAULTS = {
    "horovod": ["kill", "kill and wipe", "freeze", "leave", "unlist"],
    "torchrun": ["kill", "kill and wipe", "freeze", "leave"],
}
_LAST_FAULT_AT = 0.8  # of a run, which must not end while a host is on its way in


class ElasticSoak:
    def __init__(self, soak: Soak, launcher: str) -> None:
        self.soak = soak
        self.launcher = launcher
        self.faults: Counter[str] = Counter()
        self.deck: list[str] = []
        #: After each kill: the seconds until the next step, and with `grad` the steps that were trained again.
        self.pauses: list[float] = []
        self.repeated: list[int] = []

    def run(self, name: str, sync: str, until: int) -> float:
        """Finish one run, with faults until there have been `until` in all. Returns its dev perplexity."""
        words = [*self.soak.words, SYNCS[sync], "checkpoint.every_minutes=10", "sync.timeout_seconds=10"]
        with elastic_job(self.launcher, self.soak.folder / name, words) as job:
            job.wait_until_training()
            while self.faults.total() < until and job.records("step")[-1]["progress"] < _LAST_FAULT_AT:
                job.pace(slow=False)
                time.sleep(self.soak.random.uniform(0.2, 0.6))
                self.disturb(job, sync)
            statuses = job.statuses()
            self.soak.require(not any(statuses), f"the launchers ended with {statuses}:\n{job.news()[-3000:]}")
            for member in job.members:
                ppl = self.soak.check(job.records("sub_epoch", member))
        return ppl

    def disturb(self, job: ElasticJob, sync: str) -> None:
        choose = self.soak.random
        absent = set(NAMES) - job.members
        if absent:
            fault = "join"
            job.pace(slow=True)
            job.join(*absent)
            job.wait_until_training()
        else:
            self.deck = self.deck or choose.sample(FAULTS[self.launcher], len(FAULTS[self.launcher]))
            fault = self.deck.pop()
            start = time.monotonic()
            job.harm(fault, choose.choice(job.mortal))
            job.pace(slow=True)
            reached = job.step()
            resumed = job.wait_until_training()
            if fault.startswith("kill"):
                self.pauses.append(time.monotonic() - start)
                self.repeated += [max(0, reached - resumed)] if sync == "grad" else []
        self.faults[fault] += 1
        print(f"{self.launcher}, {sync}: {fault}, at step {job.step()}", file=sys.stderr, flush=True)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("launcher", choices=FAULTS)
    flags.add_argument("--faults", type=int, default=50)
    flags.add_argument("--syncs", nargs="+", choices=SYNCS, default=["grad", "param", "sharded"])
    flags.add_argument("--epochs", type=int, default=6, help="of each run")
    flags.add_argument("--seed", type=int, default=0)
    args = flags.parse_args()
    with tempfile.TemporaryDirectory(prefix="hvdlm-soak-") as folder:
        soak = Soak(Path(folder), args.seed, args.epochs)
        undisturbed = soak.run("undisturbed", "torch", "grad", 0)
        elastic, runs, worst = ElasticSoak(soak, args.launcher), 0, 0.0
        for index, sync in enumerate(args.syncs, 1):
            until = args.faults * index // len(args.syncs)
            while elastic.faults.total() < until:
                runs += 1
                ppl = elastic.run(f"run{runs}", sync, until)
                worst = max(worst, abs(ppl / undisturbed - 1) * (sync != "param"))
                soak.require(worst < 0.001, f"perplexity {ppl} against the undisturbed {undisturbed}")
    result = {
        "faults": elastic.faults.total(),
        "runs": runs,
        "largest_grad_difference": worst,
        "by_kind": elastic.faults,
    }
    if elastic.pauses:
        result.update(median_pause=statistics.median(elastic.pauses), longest_pause=max(elastic.pauses))
    print(json.dumps({**result, "most_steps_repeated": max(elastic.repeated, default=None)}))


if __name__ == "__main__":
    main()
