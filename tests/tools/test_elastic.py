import shutil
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


@pytest.mark.parametrize("sharded", [False, True])
def test_adapters_outlive_the_host_that_had_their_import(data, run, sharded):
    start = shutil.copytree(run, Path("start").absolute())
    words = [f"data.train={data.train}", f"data.dev={data.dev}", f"init_from={start}", "lora.rank=2", "train.epochs=6"]
    words += ["train.batch_tokens=256", "log.every_steps=1", "log.tensorboard=false", f"sync.shard_weights={sharded}"]
    train(1, *words, "run_dir=alone")
    with elastic_job("horovod", Path("job").absolute(), [*words, "sync.timeout_seconds=60"]) as job:
        job.wait_until_training()
        shutil.rmtree(start)
        job.harm("kill and wipe", "n1")
        job.wait_until_training()
        job.join("n1")
        job.wait_until_training()
        assert not any(job.statuses()), job.news()
        found = job.records("sub_epoch", "n1")
    assert [record["sentences"] for record in found] == [300] * 6
    assert found[-1]["dev_ppl"] == pytest.approx(records("alone")[-1]["dev_ppl"], 0.001)
    assert len(list(Path("job").rglob("base.safetensors"))) == 3
