"""`collect --ray` on a real local cluster with CPU devices."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from collect_fakes import calls, in_workers, is_running, relu_sweep, wait_until
from latpred.collectors.workers import cluster
from latpred.measurements.store import store

SUPPORT = Path(__file__).parents[1] / "support"
PIPES = {"stdout": subprocess.PIPE, "text": True}


@pytest.fixture
def ray_cluster(monkeypatch, tmp_path):
    pytest.importorskip("ray")
    faults = tmp_path / "calls"
    faults.mkdir()
    in_workers(monkeypatch, tmp_path, f"plant_faults({str(faults)!r})")
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    # pytest's own folders are too deep for the path of a Unix socket.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        for name in ("HOME", "RAY_TMPDIR"):  # for the cluster's token and logs
            monkeypatch.setenv(name, folder)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        command = [sys.executable, SUPPORT / "ray_cluster.py"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, **PIPES) as head:
            address, auth_mode = head.stdout.readline().split()
            monkeypatch.setenv("RAY_AUTH_MODE", auth_mode)
            yield SimpleNamespace(address=address, head=head, faults=faults)


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def tcp_addresses(roots):
    """Every address that these processes and their descendants listen on or talk to."""
    psutil = pytest.importorskip("psutil")
    family = [
        p for pid in roots for p in (psutil.Process(pid), *psutil.Process(pid).children(True))
    ]
    sockets = [each for process in family for each in process.net_connections("inet")]
    return {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}


def test_a_sweep_spreads_over_a_cluster_and_survives_a_lost_actor_and_node(ray_cluster, tmp_path):
    sizes = [5, 100, 200, 300, 990, 991]
    sweep = relu_sweep(tmp_path, sizes)
    # An op from outside the package, which the actors have never heard of, goes along.
    sweep.write_text(sweep.read_text() + "\n[[grid]]\nop = 'repeat'\nnumel = 7")
    command = [sys.executable, "-c", "import toy_op, latpred.cli; latpred.cli.main()", "collect"]
    command += ["--device", "cpu", "--json", "--sweep", sweep, "--ray", ray_cluster.address]

    def stalled():
        pids = {pid for numel, pid in calls(ray_cluster.faults) if numel >= 990 and is_running(pid)}
        assert driver.poll() is None
        return pids if len(pids) == 2 else None

    with subprocess.Popen(command, **PIPES) as driver:
        try:
            victim = min(wait_until(stalled))
            assert tcp_addresses([ray_cluster.head.pid, driver.pid]) <= {"127.0.0.1", "::1"}

            os.kill(parent_of(victim), signal.SIGKILL)  # the actor, which then comes back
            wait_until(lambda: not is_running(victim))
            wait_until(stalled)
            print(file=ray_cluster.head.stdin, flush=True)  # a node, which does not
            assert ray_cluster.head.stdout.readline() == "dropped\n"
            wait_until(lambda: not stalled())
            (ray_cluster.faults / "go").touch()
            facts = json.loads(driver.communicate(timeout=300)[0])
        finally:
            driver.kill()

    assert (driver.returncode, facts["failed"], facts["left"], len(facts["lost"])) == (0, 0, 0, 1)
    stored = pd.concat(map(pd.read_parquet, store.folder().glob("*.parquet")))
    assert sorted(stored["numel"]) == sorted([*sizes, 7])
    assert stored[stored["op"] == "repeat"]["repeats"].tolist() == [2]
    wait_until(lambda: not any(is_running(pid) for _, pid in calls(ray_cluster.faults)))

    relu_sweep(tmp_path, [5, 6, 8])  # in the same file, for the node that is left
    facts = json.loads(subprocess.run([*command, "--batch"], **PIPES, timeout=300).stdout)
    assert (facts["measured"], facts["batched"], facts["left"]) == (2, 2, 0)


def test_a_batch_whose_actor_is_lost_is_measured_one_shape_at_a_time(monkeypatch):
    def lost(*args):
        raise cluster._ActorLost("Its Ray actor is gone.")

    replaced = []
    worker = cluster.RayWorker.__new__(cluster.RayWorker)
    monkeypatch.setattr(worker, "_call", lost)
    monkeypatch.setattr(worker, "_replace_actor", lambda: replaced.append(True))
    assert worker.measure_batch(["a", "b"], 1, 1) == [cluster.Retry.ALONE] * 2 and replaced


def test_each_gpu_of_a_live_node_gets_an_actor(monkeypatch):
    nodes = [
        {"NodeID": "a", "Alive": True, "Resources": {"GPU": 2.0, "CPU": 64.0}},
        {"NodeID": "dead", "Alive": False, "Resources": {"GPU": 8.0}},
        {"NodeID": "head", "Alive": True, "Resources": {"CPU": 4.0}},
    ]
    monkeypatch.setattr(cluster, "RayWorker", lambda ray, *address: address)
    ray = SimpleNamespace(nodes=lambda: nodes)
    assert cluster._workers(ray, "cuda") == [("a", "cuda", 0), ("a", "cuda", 1)]
    del nodes[0]
    with pytest.raises(cluster.DeviceError, match="has no GPU"):
        cluster._workers(ray, "cuda")


@pytest.mark.parametrize("address", ["local", "", "127.0.0.1:port"])
def test_it_never_starts_a_cluster_of_its_own(cli, monkeypatch, address):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, err = cli("collect", "--device", "cpu", "--sweep", "smoke", "--ray", address)
    assert code == 1 and "HOST:PORT" in err


def test_a_cluster_that_is_down_and_a_missing_extra_are_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        command = ("collect", "--gpu", "--ray", f"127.0.0.1:{port.getsockname()[1]}")
        assert "No Ray cluster answers" in cli(*command)[2]
        port.listen()
        assert "latpred[ray]" in cli(*command)[2]
