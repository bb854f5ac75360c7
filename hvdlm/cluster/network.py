"""Finding rank 0, and the interface that reaches the other hosts."""

import ipaddress
import json
import logging
import socket
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import psutil
from torch.distributed import PrefixStore, Store, TCPStore

from hvdlm.cluster.launch import Launch
from hvdlm.errors import RunError, UserError

log = logging.getLogger(__name__)
T = TypeVar("T")


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def source_address(peer: str) -> str:
    """Our address on the route to `peer`. Connecting a UDP socket sends nothing."""
    family, _, _, _, address = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def interfaces() -> dict[str, str]:
    """This host's interface names by address."""
    return {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def meet(launch: Launch, timeout: float, noun: str = "rank", again: bool = False) -> tuple[Store, str]:
    """Wait until all have reached the store on rank 0's host. Return it, and the interface to talk over.

    `again` says that the store may have seen earlier meetings.
    The host's own name is no guide: on Debian it resolves to 127.0.1.1, and the first interface may be Docker's.
    """
    assert launch.master
    place, waiting = f"{launch.master}:{launch.port}", _Waiting(timeout)
    serves = launch.rank == 0 and not launch.store_is_served
    advice = f"check that it runs, and that MASTER_ADDR (or --master) is {noun} 0's address as this host sees it"
    address = "127.0.0.1" if serves else waiting.until(lambda: _knock(launch, noun), advice)
    try:
        limit = timedelta(seconds=timeout)
        server = TCPStore(address, launch.port, None, serves, limit, wait_for_workers=False, multi_tenant=True)
    except RuntimeError as error:
        raise UserError(
            f"cannot {'listen on' if serves else 'use'} {place}: another program or job seems to have that port; "
            "choose another with MASTER_PORT or --master HOST:PORT"
        ) from error
    try:
        this_round = _Round(server, launch) if again or launch.store_is_served else None
        name = waiting.until(this_round.name, advice) if this_round else "only"
        store = PrefixStore(f"hvdlm/{noun}/{name}", server)
        if store.add(f"claim/{launch.rank}", 1) > 1:
            raise UserError(f"{noun} {launch.rank} has joined {place} twice; give each its own RANK or --node-rank")
        store.set(f"member/{launch.rank}", json.dumps([source_address(address), launch.size]))
        if (size := json.loads(store.get("member/0"))[1]) != launch.size:
            store.set("refusal", f"{noun} 0 expects {size} {noun}s, and {noun} {launch.rank} {launch.size}")
        else:
            store.set(f"ready/{launch.rank}", "")

        def everyone() -> list[str]:
            if this_round:
                this_round.answer()
            if store.check(["refusal"]):
                raise UserError(f"{store.get('refusal').decode()}; give all the same WORLD_SIZE or --nodes")
            if missing := [str(rank) for rank in range(launch.size) if not store.check([f"ready/{rank}"])]:
                raise _NotYet(f"{noun} {', '.join(missing)} to join at {place}")
            return [json.loads(store.get(f"member/{rank}"))[0] for rank in range(launch.size)]

        addresses = waiting.until(everyone, f"start every {noun} with this host's address and port, past any firewall")
    except RuntimeError as error:
        raise RunError(f"{noun} 0 at {place} left before the job began; see its message") from error
    mine = addresses[launch.rank]
    if is_loopback(mine) and (remote := next((peer for peer in addresses if not is_loopback(peer)), None)):
        mine = source_address(remote)
    return store, interfaces().get(mine, "lo")


class _Round:
    """The store outlives a restart, and hosts count restarts differently. So rank 0 names each round.

    A rank asks with a random word, to which no earlier round can have left an answer.
    """

    def __init__(self, server: Store, launch: Launch) -> None:
        self._store = PrefixStore("hvdlm/rounds", server)
        self._launch = launch
        self._word = uuid.uuid4().hex

    def name(self) -> str:
        if self._launch.rank == 0:
            return self._word
        self._store.set(f"question/{self._launch.rank}", self._word)
        if not self._store.check([f"answer/{self._word}"]):
            raise _NotYet("rank 0 to join")
        return self._store.get(f"answer/{self._word}").decode()

    def answer(self) -> None:
        if self._launch.rank:
            return
        for rank in range(1, self._launch.size):
            if self._store.check([f"question/{rank}"]):
                self._store.set(f"answer/{self._store.get(f'question/{rank}').decode()}", self._word)


class _NotYet(Exception):
    """Its message says what is being waited for."""


class _Waiting:
    def __init__(self, timeout: float) -> None:
        self.timeout, self.start, self.next_note = timeout, time.monotonic(), min(5.0, timeout / 2)

    def until(self, attempt: Callable[[], T], advice: str) -> T:
        while True:
            try:
                return attempt()
            except _NotYet as what:
                waited = time.monotonic() - self.start
                if waited > self.timeout:
                    raise RunError(
                        f"gave up after {self.timeout:g} s (sync.timeout_seconds) of waiting for {what}; {advice}"
                    ) from None
                if waited > self.next_note:
                    log.info("Waiting for %s: %d s of at most %g", what, waited, self.timeout)
                    self.next_note = min(2 * waited, waited + 60)
                time.sleep(min(0.5, 0.02 + waited / 20))


def _knock(launch: Launch, noun: str) -> str:
    try:
        with socket.create_connection((launch.master, launch.port), timeout=2) as connection:
            return connection.getpeername()[0]
    except (OSError, UnicodeError) as error:  # a name may not resolve until its pod is up
        reason = getattr(error, "strerror", None) or error
        raise _NotYet(f"{noun} 0 at {launch.master}:{launch.port} ({reason})") from None
