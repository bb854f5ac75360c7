"""A real two-node SLURM inside a network namespace. Needs root, and Debian's slurmctld, slurmd, slurm-client, munge.

example: python -m tools.slurm_cluster srun -N2 hvdlm-doctor
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tools.netns import Host, two_hosts

_CONFIG = """
ClusterName=hvdlm
SlurmctldHost=n1({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName=n1 NodeHostname=n1 NodeAddr={address} Port=17001 CPUs=2
NodeName=n2 NodeHostname=n1 NodeAddr={address} Port=17002 CPUs=2
PartitionName=all Nodes=n[1-2] Default=YES State=UP
"""


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()
    process.wait()


@dataclass(frozen=True)
class Login:
    host: Host
    config: Path

    def __call__(self, *words: object) -> list[str]:
        """`words`, as a command on the cluster's login node."""
        return self.host.command("env", f"SLURM_CONF={self.config}", *words)


@contextmanager
def slurm() -> Iterator[Login]:
    with ExitStack() as stack:
        host, _ = stack.enter_context(two_hosts())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True)))
        folder.chmod(0o755)
        host.hosts_file.write_text(f"127.0.0.1 localhost\n{host.address} n1 n2\n")
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, address=host.address))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        log = stack.enter_context(open(folder / "log", "wb"))
        command = Login(host, folder / "slurm.conf")

        def start(*words: object) -> None:
            stack.callback(_end, subprocess.Popen(command(*words), stdout=log, stderr=log))

        def output(*words: str) -> str:
            return subprocess.run(command(*words), capture_output=True, text=True).stdout.strip()

        def wait_for(condition: Callable[[], bool]) -> None:
            end = time.monotonic() + 60
            while not condition():
                if time.monotonic() > end:
                    raise TimeoutError((folder / "log").read_text()[-3000:])
                time.sleep(0.2)

        places = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *places)
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: output("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        try:
            yield command
        finally:
            output("scancel", "--user=root")  # this cluster's jobs only
            wait_for(lambda: not output("squeue", "--noheader"))


if __name__ == "__main__":
    if sys.argv[1:2] in (["-h"], ["--help"]):
        sys.exit(__doc__)
    with slurm() as on_cluster:
        sys.exit(subprocess.call(on_cluster(*(sys.argv[1:] or ["bash"]))))
