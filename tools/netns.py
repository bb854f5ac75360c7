"""Test hosts on one machine: network namespaces joined by a switch of their own. Needs root and iproute2.

Like Debian desktops, their names resolve to 127.0.1.1 at home, and a Docker-like bridge is their first interface.

example: python -m tools.netns --rate 100mbit
"""

import argparse
import re
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "link0"


@dataclass(frozen=True)
class Host:
    name: str
    namespace: str
    address: str
    hosts_file: Path

    def command(self, *words: object) -> list[str]:
        """`words`, as a command that runs on this host."""
        setup = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", setup, "sh"]
        return [*enter, self.name, str(self.hosts_file), *map(str, words)]

    def listeners(self) -> set[tuple[str, str]]:
        """The address and the program of each TCP socket that listens on this host."""
        table = subprocess.check_output(["ss", "--net", self.namespace, "-ltnpH"], text=True)
        return set(re.findall(r'^LISTEN +\d+ +\d+ +(\S+):\d+ +\S+ *(?:users:\(\("([^"]*))?', table, re.MULTILINE))

    def bytes_sent(self, interface: str = INTERFACE) -> int:
        """The kernel's count, headers included."""
        return int(subprocess.check_output(self.command("cat", f"/sys/class/net/{interface}/statistics/tx_bytes")))


def _ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def some_hosts(count: int, rate: str | None = None) -> Iterator[list[Host]]:
    """`rate` shapes what each sends, in tc's units, such as 100mbit. The hosts can reach nothing but each other."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        switch = f"hvdlm-{uuid.uuid4().hex[:8]}"
        hosts = [Host(f"n{i}", f"{switch}-{i}", f"10.77.0.{i}", folder / f"hosts{i}") for i in range(1, count + 1)]
        for namespace in [switch, *(host.namespace for host in hosts)]:
            _ip(f"netns add {namespace}")
            stack.callback(_ip, f"netns delete {namespace}")
        _ip(f"-n {switch} link add switch up type bridge")
        for host in hosts:
            others = "".join(f"{other.address} {other.name}\n" for other in hosts if other != host)
            host.hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n{others}")
            _connect(host, switch, rate)
        yield hosts


def _connect(host: Host, switch: str, rate: str | None) -> None:
    _ip(f"-n {host.namespace} link add docker0 type bridge")
    _ip(f"-n {host.namespace} address add 172.17.0.1/16 dev docker0")
    _ip(f"-n {host.namespace} link add {INTERFACE} type veth peer name {host.name} netns {switch}")
    _ip(f"-n {switch} link set dev {host.name} master switch up")
    _ip(f"-n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
    for interface in ("lo", "docker0", INTERFACE):
        _ip(f"-n {host.namespace} link set {interface} up")
    if rate:
        _ip(f"netns exec {host.namespace} tc qdisc add dev {INTERFACE} root tbf rate {rate} burst 32kb latency 50ms")


def two_hosts(rate: str | None = None) -> AbstractContextManager[list[Host]]:
    return some_hosts(2, rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", help="of the link, such as 100mbit")
    with two_hosts(parser.parse_args().rate) as hosts, suppress(KeyboardInterrupt, EOFError):
        for host in hosts:
            print(f"A shell on {host.name} ({host.address}):\n  {shlex.join(host.command('bash'))}")
        input("Press Enter to remove the hosts.\n")


if __name__ == "__main__":
    main()
