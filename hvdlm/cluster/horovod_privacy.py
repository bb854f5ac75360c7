"""Keeping a horovodrun job to its own workers. This runs inside our Horovod, where `horovod_edits` calls it.

It is copied there together with `routes`, so it imports nothing else of hvdlm.
"""

import hmac
import os
import re
import secrets
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from shlex import quote

from hvdlm.cluster import routes

#: The variable that brings the job's secret to its workers.
SECRET = "HOROVOD_JOB_SECRET"
#: The script that it reads ends in `exec`, so the rest runs only if nothing arrived.
RUN_STDIN = "sh -c " + quote(
    'eval "$(cat)"; echo "error: ssh did not pass its standard input on, which horovodrun needs" >&2; exit 2'
)
_NAME_THE_INTERFACE = "name the interface between the hosts with --network-interface"


@cache
def job_secret() -> str:
    """The launcher's. It is new even if the launcher inherited another job's."""
    return secrets.token_hex(32)


def is_job_secret(word: str) -> bool:
    return hmac.compare_digest(word.encode(), job_secret().encode())


def is_local(host: str) -> bool:
    try:
        return routes.is_local(routes.resolve(host))
    except OSError:
        return False  # a name that only ssh knows


def launcher_interfaces(named: Collection[str] | None, hosts: Collection[str], elastic: bool) -> set[str]:
    """Where the launcher listens. An elastic job that names an interface expects other hosts later."""
    remote = [host for host in hosts if not is_local(host)]
    if remote and routes.loopback_interface() in (named or ()):
        sys.exit(f"error: {remote[0]} cannot reach this host's loopback; {_NAME_THE_INTERFACE}")
    if named and (remote or elastic):
        return set(named)
    if not remote:
        return {routes.loopback_interface()}
    try:
        return {routes.interface_towards(remote[0])}
    except OSError as error:
        sys.exit(f"error: there is no route to {remote[0]} ({error.strerror}); correct it, or {_NAME_THE_INTERFACE}")


def listening_address(interfaces: Collection[str]) -> str:
    interface = next(iter(interfaces))
    if address := routes.address_of(interface):
        return address
    sys.exit(f"error: this host has no interface {interface} with an IPv4 address; {_NAME_THE_INTERFACE}")


def local_hosts_only(discover: Callable[[], dict[str, int]]) -> Callable[[], dict[str, int]]:
    """For an elastic job on loopback, which a rank on another host could never reach."""

    @cache
    def admit(host: str) -> bool:
        if is_local(host):
            return True
        remedy = f"start it again, and {_NAME_THE_INTERFACE}"
        print(f"{host} cannot join a job that listens on loopback; {remedy}", file=sys.stderr)
        return False

    return lambda: {host: slots for host, slots in discover().items() if admit(host)}


@dataclass(frozen=True)
class Command:
    """A worker's command line, and apart from it the variables, since every user can read a command line."""

    line: str
    variables: Mapping[str, str]

    def with_defaults(self, variables: Mapping[str, str]) -> "Command":
        return replace(self, variables={**variables, **self.variables})

    def with_overrides(self, variables: Mapping[str, str]) -> "Command":
        return replace(self, variables={**self.variables, **variables})

    def script(self) -> str:
        """For `RUN_STDIN` on another host. With `command`, a variable that is read-only there does not end it."""
        exports = [
            f"command export {name}={quote(value)} 2>/dev/null"
            for name, value in self.variables.items()
            if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
        ]
        return "\n".join([f"cd {quote(os.getcwd())} 2>/dev/null", *exports, f"exec env {self.line}"])


def interface_variables(named: Collection[str] | None) -> dict[str, str]:
    """What --network-interface tells the workers."""
    if not named:
        return {}
    return {"HOROVOD_GLOO_IFACE": next(iter(named)), "NCCL_SOCKET_IFNAME": "=" + ",".join(named)}


def choose_worker_interface() -> None:
    """Unless one is named, it is the one that reaches the launcher, so it may have another name on each host."""
    if not (launcher := os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR")):
        return
    named = None if routes.is_loopback(routes.resolve(launcher)) else os.environ.get("HOROVOD_GLOO_IFACE")
    routes.use_interface(named or routes.interface_towards(launcher))
