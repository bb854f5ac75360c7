import time
from pathlib import Path

import pytest

from tests.support import records, train
from tools.elastic_jobs import elastic_job

pytestmark = pytest.mark.root


@pytest.mark.parametrize("reduce_type", ["grad", "param"])
@pytest.mark.parametrize("launcher", ["horovod", "torchrun"])
def test_a_job_loses_rank_0_with_its_disk_gains_a_host_and_finishes(data, launcher, reduce_type):
    words = [*data.words, "train.epochs=10", "optim.name=adamw", "optim.lr=0.002", "log.every_steps=1"]
    words += [f"sync.reduce_type={reduce_type}", "sync.sync_step=3", "sync.timeout_seconds=60"]
    train(1, *words, "run_dir=alone")
    with elastic_job(launcher, Path("job").absolute(), words) as job:
        job.wait_until_training()
        job.harm("kill and wipe", "n1")
        reached = job.step()
        assert reached - job.wait_until_training() <= (2 if reduce_type == "grad" else 3)
        job.join("n1")
        job.wait_until_training()
        for host in job.hosts.values():
            assert {address for address, _ in host.listeners()} <= {host.address}
        assert not any(job.statuses()), job.news()
        found = [job.records("sub_epoch", name) for name in ("n1", "n2", "n3")]
    for on_one_host in found:
        assert [(r["epoch"], r["sentences"], r["tokens"]) for r in on_one_host] == [
            (e + 1, 300, data.tokens) for e in range(10)
        ]
        assert on_one_host[-1]["world_size"] == 3
        assert on_one_host[-1]["dev_ppl"] == pytest.approx(
            records("alone")[-1]["dev_ppl"], 0.001 if reduce_type == "grad" else 0.2
        )


def test_a_horovod_job_outlives_a_rank_that_dies_while_it_regroups(data, monkeypatch):
    monkeypatch.setenv("HOROVOD_GLOO_TIMEOUT_SECONDS", "12")  # Gloo waits five times that for a connection
    words = [*data.words, "train.epochs=10", "log.every_steps=1", "sync.timeout_seconds=10"]
    with elastic_job("horovod", Path("job").absolute(), words) as job:
        job.wait_until_training()
        job.harm("unlist", "n3")
        job.wait_until_training()
        job.join("n3")
        job.wait_for(lambda: job.news().count("the hosts change") == 2, "the regrouping")
        time.sleep(1.5)  # the two wait for the newcomer, which takes longer to start
        job.harm("kill", "n1")
        job.wait_until_training()
        assert not any(job.statuses()), job.news()
        assert [record["sentences"] for record in job.records("sub_epoch", "n2")] == [300] * 10
