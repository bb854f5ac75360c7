"""This host's addresses and interfaces. Our Horovod gets a copy of this file, so it imports nothing else of hvdlm."""

import ipaddress
import os
import socket

import psutil

LOOPBACK = "127.0.0.1"


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def is_local(address: str) -> bool:
    return is_loopback(address) or address in interfaces()


def resolve(host: str) -> str:
    """The host's IPv4 address, or else its IPv6 address."""
    *_, endpoint = min(socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM), key=lambda entry: entry[0])
    return str(endpoint[0])


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def source_address(peer: str) -> str:
    """Our address on the route to `peer`. Connecting a UDP socket sends nothing."""
    address = resolve(peer)
    with socket.socket(family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return probe.getsockname()[0]


def interfaces() -> dict[str, str]:
    """This host's interface names by address."""
    return {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def loopback_interface() -> str:
    return interfaces().get(LOOPBACK, "lo")


def interface_towards(peer: str) -> str:
    return interfaces().get(source_address(peer)) or loopback_interface()


def address_of(interface: str) -> str | None:
    """The interface's first IPv4 address, which is the one that Gloo takes."""
    entries = psutil.net_if_addrs().get(interface, [])
    return next((entry.address for entry in entries if entry.family == socket.AF_INET), None)


def use_interface(interface: str) -> None:
    """Keep the sockets of Gloo and NCCL on this interface. Between hosts, the user's variables may name another."""
    variables = {
        "HOROVOD_GLOO_IFACE": interface,
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",  # without the sign, NCCL would take eth1 to mean eth10 as well
    }
    on_one_host = interface == loopback_interface()
    for name, value in variables.items():
        if on_one_host or not os.environ.get(name):
            os.environ[name] = value
