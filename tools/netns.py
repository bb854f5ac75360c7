"""Two test hosts on one machine: network namespaces joined by a link of their own. Needs root and iproute2.

Like Debian desktops, their names resolve to 127.0.1.1 at home, and a Docker-like bridge is their first interface.

example: python -m tools.netns --rate 100mbit
"""

import argparse
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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


def _ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def two_hosts(rate: str | None = None) -> Iterator[tuple[Host, Host]]:
    """`rate` shapes each direction, in tc's units, such as 100mbit. The hosts can reach nothing else."""
    with ExitStack() as stack:
        folder, tag = Path(stack.enter_context(tempfile.TemporaryDirectory())), uuid.uuid4().hex[:8]
        first, second = (Host(f"n{i}", f"hvdlm-{tag}-{i}", f"10.77.0.{i}", folder / f"hosts{i}") for i in (1, 2))
        for host, other in [(first, second), (second, first)]:
            host.hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n{other.address} {other.name}\n")
            _ip(f"netns add {host.namespace}")
            stack.callback(_ip, f"netns delete {host.namespace}")
            _ip(f"-n {host.namespace} link add docker0 type bridge")
            _ip(f"-n {host.namespace} address add 172.17.0.1/16 dev docker0")
        _ip(f"-n {first.namespace} link add {INTERFACE} type veth peer name {INTERFACE} netns {second.namespace}")
        for host in (first, second):
            _ip(f"-n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            for interface in ("lo", "docker0", INTERFACE):
                _ip(f"-n {host.namespace} link set {interface} up")
            if rate:
                shape = f"tc qdisc add dev {INTERFACE} root tbf rate {rate} burst 32kb latency 50ms"
                _ip(f"netns exec {host.namespace} {shape}")
        yield first, second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", help="of the link, such as 100mbit")
    with two_hosts(parser.parse_args().rate) as hosts, suppress(KeyboardInterrupt, EOFError):
        for host in hosts:
            print(f"A shell on {host.name} ({host.address}):\n  {shlex.join(host.command('bash'))}")
        input("Press Enter to remove the hosts.\n")


if __name__ == "__main__":
    main()
