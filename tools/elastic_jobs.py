"""Elastic jobs on test hosts with a disk each, whose hosts can be harmed, taken away and brought back. Needs root."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hvdlm.reporting import metrics
from tools.bench.common import ROOT
from tools.netns import Host, some_hosts
from tools.soak import alive, send, workers

NAMES = ["n1", "n2", "n3"]


class ElasticJob(ABC):
    """Hosts n1 to n3 train, with one rank each. All see their own disk under one path."""

    #: The hosts that may fail.
    mortal = NAMES

    def __init__(self, folder: Path, hosts: list[Host], words: list[str]) -> None:
        self.folder = folder
        self.hosts = {host.name: host for host in hosts}
        self.words = [
            "-m",
            "tools.paced",
            folder / "slow",
            *words,
            f"run_dir={folder}/disk/run",
            "checkpoint.every_host=true",
        ]
        self.members = set(NAMES)
        self.launchers: dict[str, subprocess.Popen[bytes]] = {}
        self._seen = 0
        for name in ["disk", *NAMES]:
            (folder / name).mkdir(parents=True)
        (folder / "output").touch()
        self.pace(slow=True)

    def pace(self, slow: bool) -> None:
        """A job begins slow. Let it run at full speed only while no host is on its way in."""
        if slow:
            (self.folder / "slow").touch()
        else:
            (self.folder / "slow").unlink(missing_ok=True)

    def on(self, name: str, *words: object) -> list[str]:
        mount = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        return self.hosts[name].command("sh", "-c", mount, "sh", self.folder / name, self.folder / "disk", *words)

    def launch(self, name: str, command: list[str], **env: str) -> None:
        with open(self.folder / "output", "ab") as output:
            variables = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), **env}
            self.launchers[name] = subprocess.Popen(command, stdout=output, stderr=output, env=variables)

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def processes(self, name: str) -> list[psutil.Process]:
        """What runs on a host."""

    @abstractmethod
    def join(self, name: str) -> None: ...

    def forget(self, name: str) -> None:
        self.members.remove(name)

    def harm(self, fault: str, name: str) -> None:
        """kill, kill and wipe, freeze, leave or, for Horovod, unlist."""
        victims = self.processes(name)
        if fault == "freeze":
            send(victims, signal.SIGSTOP)
            # Ranks that are just regrouping have no heartbeat, and cannot notice.
            self.wait_for(lambda: re.search("frozen|the hosts change", self.news()), "the others to notice")
        if fault == "leave":
            send(victims[:1], signal.SIGTERM)
        elif fault != "unlist":
            send(victims, signal.SIGKILL)
        self.forget(name)
        self.wait_for(lambda: not alive(victims), f"{name} to go")
        if fault == "kill and wipe":
            shutil.rmtree(self.folder / name / "run")

    def news(self) -> str:
        """The output since training last went on."""
        return (self.folder / "output").read_text(errors="replace")[self._seen :]

    def wait_for(self, condition: Callable[[], object], what: str, seconds: float = 120) -> None:
        end = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > end:
                raise TimeoutError(f"waited {seconds} s for {what}:\n{self.news()[-6000:]}")
            time.sleep(0.05)

    def wait_until_training(self) -> int:
        """Until the present members have trained a step together. Returns the step that they went on from."""
        began = re.compile(rf"{len(self.members)} ranks \((?:.|\n)*Plan:")
        self.wait_for(lambda: began.search(self.news()), f"{sorted(self.members)} to start")
        resumed = int([0, *re.findall(r"Resuming from .*, step (\d+)", self.news())][-1])
        self.wait_for(lambda: self.step() > resumed or "Finished" in self.news(), "a step")
        self._seen += len(self.news())
        return resumed

    def records(self, event: str, name: str | None = None) -> list[metrics.Record]:
        found = metrics.read(self.folder / (name or min(self.members)) / "run")
        return [record for record in found if record["event"] == event]

    def step(self) -> int:
        return max((record["step"] for record in self.records("step")), default=0)

    def statuses(self) -> list[int]:
        """Of the launchers that are left, once they have ended."""
        self.pace(slow=False)
        self.wait_for(lambda: all(job.poll() is not None for job in self.launchers.values()), "the end", 600)
        return [job.returncode for job in self.launchers.values()]

    def end(self) -> None:
        for job in self.launchers.values():
            with suppress(psutil.Error):
                if job.poll() is None:
                    launcher = psutil.Process(job.pid)
                    send([*launcher.children(recursive=True), launcher], signal.SIGKILL)
            job.wait()


class HorovodJob(ElasticJob):
    """horovodrun runs on a fourth host. Only the login is stood in for: `ssh` enters a host's namespace."""

    def start(self) -> None:
        cases = "".join(f'{name}) exec {shlex.join(self.on(name, "sh", "-c"))} "$2";;\n' for name in NAMES)
        self._script("ssh", f'shift $(($# - 2))\ncase "$1" in\n{cases}esac')
        self._list_members()
        flags = ["-np", 3, "--min-np", 2, "--max-np", 3, "--host-discovery-script", self.folder / "discover"]
        flags += ["--blacklist-cooldown-range", 1, 1]
        command = [sys.executable, "-m", "horovod.runner.launch", *flags, sys.executable, *self.words]
        self.launch("n4", self.hosts["n4"].command(*command), PATH=f"{self.folder}:{os.environ['PATH']}")

    def _script(self, name: str, text: str) -> None:
        new = self.folder / "new-script"
        new.write_text(f"#!/bin/sh\n{text}\n")
        new.chmod(0o755)
        new.rename(self.folder / name)

    def _list_members(self) -> None:
        self._script("discover", "\n".join(f"echo {name}:1" for name in sorted(self.members)))

    def processes(self, name: str) -> list[psutil.Process]:
        ranks = workers(self.launchers["n4"].pid)
        return [rank for rank in ranks if rank.environ().get("HOROVOD_HOSTNAME") == name]

    def forget(self, name: str) -> None:
        super().forget(name)
        self._list_members()

    def join(self, name: str) -> None:
        self.members.add(name)
        self._list_members()


class TorchrunJob(ElasticJob):
    mortal = ["n1", "n2"]  # noqa: RUF012  # n3 holds the rendezvous, and n1 has rank 0

    def start(self) -> None:
        for name in reversed(NAMES):
            self.join(name)

    def processes(self, name: str) -> list[psutil.Process]:
        agent = psutil.Process(self.launchers[name].pid)
        return [agent, *agent.children(recursive=True)]

    def forget(self, name: str) -> None:
        super().forget(name)
        self.launchers.pop(name).wait(60)

    def join(self, name: str) -> None:
        self.members.add(name)
        flags = ["--nnodes=2:3", "--max-restarts=1000", "--rdzv-id=job"]
        flags += [f"--rdzv-endpoint={self.hosts['n3'].address}:29400"]
        flags += ["--rdzv-conf=last_call_timeout=1,keep_alive_interval=1"]
        self.launch(name, self.on(name, sys.executable, "-m", "hvdlm.cluster.torchrun", *flags, *self.words))


@contextmanager
def elastic_job(launcher: str, folder: Path, words: list[str]) -> Iterator[ElasticJob]:
    """Started under `horovod` or `torchrun`. `folder` must be new."""
    with some_hosts(4) as hosts:
        job = (HorovodJob if launcher == "horovod" else TorchrunJob)(folder, hosts, words)
        try:
            job.start()
            yield job
        finally:
            job.end()
