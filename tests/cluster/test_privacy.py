"""Whom a job hears. The workers here import no torch, so they start at once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hvdlm.cluster import horovod_privacy, network, routes
from hvdlm.cluster.launch import detect
from tests.support import shell

STRANGER = """
import base64, http.client, os, pickle, socket, struct
from horovod.runner.common.util import network, secret
from horovod.runner.elastic.worker import WorkerNotificationManager

class Payload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)

def ask(method, path, body=None, **headers):
    launcher = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    connection = http.client.HTTPConnection(*launcher)
    connection.request(method, path, body, headers)
    try:
        return connection.getresponse().status
    except ConnectionError:
        return None

ours = os.environ["HOROVOD_JOB_SECRET"]
assert ask("PUT", "/a/b", b"1", Authorization=ours) == ask("GET", "/a/b", Authorization=ours) == 200
for method in ("GET", "PUT", "DELETE", "HEAD"):
    assert ask(method, "/a/b") == ask(method, "/a/b", Authorization="inherited") == 403
payload = pickle.dumps(Payload())
assert ask("PUT", "/worker_addresses/localhost:0", base64.b64encode(payload), Authorization=ours) != 200

key = secret.make_secret_key()
service = network.BasicService("service", key, ["lo"])
for signature in (bytes(32), secret.compute_digest(key, payload)):
    with socket.create_connection(("127.0.0.1", service.get_port())) as connection:
        connection.sendall(signature + struct.pack("i", len(payload)) + payload)
        assert not connection.recv(1)
WorkerNotificationManager().init(nic="lo")  # a worker is heard, and does not go through the proxy
"""


def elastic(hosts):
    Path("hosts").write_text(f"#!/bin/sh\n{hosts}\n")
    Path("hosts").chmod(0o755)
    return ["horovodrun", "-np", 1, "--min-np", 1, "--max-np", 2, "--host-discovery-script", "./hosts"]


def test_horovod_hears_only_its_workers_and_unpickles_nothing():
    env = {**os.environ, horovod_privacy.SECRET: "inherited", "http_proxy": "http://127.0.0.1:1", "no_proxy": ""}
    result = shell(*elastic("echo localhost:1"), sys.executable, "-c", STRANGER, env=env)
    assert result.status == 0, result.err
    assert not Path("unpickled").exists()


def test_a_job_on_loopback_turns_another_host_away(monkeypatch, capsys):
    monkeypatch.setattr(routes, "resolve", {"here": "127.0.1.1", "there": "192.0.2.1"}.get)
    discover = horovod_privacy.local_hosts_only(lambda: {"here": 2, "there": 2})
    assert discover() == discover() == {"here": 2}
    assert capsys.readouterr().err.count("there cannot join") == 1
    with pytest.raises(SystemExit, match="--network-interface"):
        horovod_privacy.launcher_interfaces({"lo"}, ["here", "there"], elastic=False)


@pytest.mark.parametrize("login_shell", ["sh", "bash"])
def test_variables_reach_another_host_unchanged(login_shell):
    awkward = 'it\'s "$HOME" `id` \\\n two\udcff'
    variables = {"UID": "7", "SHELLOPTS": "", "not.a.name": "x", "AWKWARD": awkward}
    script = horovod_privacy.Command("printenv AWKWARD", variables).script()
    remote = [login_shell, "-c", horovod_privacy.RUN_STDIN.replace("sh", login_shell, 1)]
    assert subprocess.check_output(remote, input=os.fsencode(script)) == os.fsencode(awkward + "\n")
    assert "standard input" in shell(*remote, input="").refused().err


@pytest.mark.parametrize(
    ("interface", "given", "expected"), [("lo", "ib0", "=lo"), ("eth1", "ib0", "ib0"), ("eth1", "", "=eth1")]
)
def test_nccl_is_kept_on_the_interface_in_use(monkeypatch, interface, given, expected):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": given})
    routes.use_interface(interface)
    assert os.environ["NCCL_SOCKET_IFNAME"] == expected


@pytest.mark.slow
def test_horovods_workers_get_nccl_on_loopback():
    script = "import os, horovod.torch; print(os.environ['NCCL_SOCKET_IFNAME'])"
    env = {**os.environ, "NCCL_SOCKET_IFNAME": "ib0"}
    assert shell("horovodrun", "-np", 1, sys.executable, "-c", script, env=env).ok().out.endswith(":=lo\n")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=0 MASTER_ADDR=desk", "127.0.1.1"),
        ("NODE_RANK=0 MASTER_ADDR=localhost", "127.0.0.1"),
        ("NODE_RANK=0 MASTER_ADDR=desk", "192.0.2.1"),
        ("NODE_RANK=0 MASTER_ADDR=0.0.0.0", "192.0.2.1"),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_STEP_NODELIST=desk,other", "198.51.100.1"),
    ],
)
def test_where_rank_0_listens_when_its_name_means_loopback(monkeypatch, variables, expected):
    monkeypatch.setattr(routes, "resolve", lambda host: {"desk": "127.0.1.1", "localhost": "127.0.0.1"}.get(host, host))
    monkeypatch.setattr(routes, "source_address", {"other": "198.51.100.1"}.get)
    monkeypatch.setattr(network, "_outward_addresses", lambda: ["192.0.2.1"])
    launch = detect(dict(word.split("=") for word in ["WORLD_SIZE=2", *variables.split()]))
    assert network.master_address(launch) == expected
