"""``etx batch --scheduler``, on real clusters on loopback."""

import json
import time
from pathlib import Path

import pytest

from etx_plugin_workbench.batch.slots import Slots

# Each notes when it ran. ``large`` takes more than a worker's share.
FACTORIES = """
import os, pathlib, time, torch

def small(held=None):
    start = time.time()
    time.sleep(3)
    pathlib.Path({log!r}, str(os.getpid())).write_text(f"{{start}} {{time.time()}}")
    return torch.nn.Linear(2, 2), (torch.ones(1, 2),)

def labelled():
    import etx
    return etx.Model(*small(), files={{"labels.txt": b"cat"}})

def large():
    return small(b"x" * 4_000_000_000)
"""


@pytest.fixture
def fleet(toy, cli, tmp_path):
    """``fleet(factories, **settings)`` runs a job for each on a new cluster, and gives the times when they ran."""
    distributed = pytest.importorskip("distributed")
    (log := tmp_path / "log").mkdir()
    Path("timed.py").write_text(FACTORIES.format(log=str(log)))

    def run(factories, adapt=False, **settings):
        models = "".join(f'models.m{index}.model = "timed.py:{name}"\n' for index, name in enumerate(factories))
        Path("etx.toml").write_text(f'recipes = "toy/cpu"\n{models}')
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path / "dask")}
        with distributed.LocalCluster(**local, **settings) as cluster:
            if adapt:
                cluster.adapt(minimum=0, maximum=1)
                time.sleep(1.5)
                assert not cluster.workers
            outcome = cli("batch", "--force", "--json", "--scheduler", cluster.scheduler_address)
        assert json.loads(outcome.out)["exported"] == len(factories), outcome.out
        return [tuple(map(float, path.read_text().split())) for path in log.iterdir()]

    return run


def most_at_once(times):
    return max(sum(start <= moment < end for start, end in times) for moment, _ in times)


@pytest.mark.parametrize(
    ("threads", "gigabytes", "count"), [(32, 16, 4), (32, 2, 1), (2, 64, 2), (1, 64, 1), (32, 512, 8)]
)
def test_slots_follow_memory(threads, gigabytes, count):
    assert Slots(threads, gigabytes * 10**9).count == count


@pytest.mark.slow
def test_an_adaptive_cluster_with_no_worker_starts(fleet):
    assert len(fleet(["small"], adapt=True, n_workers=0, threads_per_worker=1)) == 1


def test_side_files_come_back(fleet):
    fleet(["labelled"], n_workers=1, threads_per_worker=1)
    assert Path("programs/m0/toy-cpu.pte.files/labels.txt").read_text() == "cat"


@pytest.mark.slow
def test_a_worker_with_many_threads_is_bounded_by_its_memory(fleet):
    times = fleet(["small"] * 4, n_workers=1, threads_per_worker=32, memory_limit="8GB")
    assert (len(times), most_at_once(times)) == (4, 2)


@pytest.mark.slow
def test_a_job_that_outgrows_its_share_runs_again_alone(fleet):
    times = fleet(["large", "small"], n_workers=1, threads_per_worker=32, memory_limit="8GB")
    assert (len(times), most_at_once(times)) == (2, 1)
