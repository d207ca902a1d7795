"""F3 on two machines joined by a wire, under Ray and under torchrun."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
from namespaces import Machine, wait_until
from runs import R, Run

pytestmark = pytest.mark.long

COMMAND = [sys.executable, "-m", "trainer.main"]
RAY = Path(sys.executable).with_name("ray")
HEAD = "192.0.2.1:6379"

# Grading of step N waits while the file hold-N exists.
GATED = """
import pathlib, time, zlib

def compute_score(solution_str, ground_truth):
    gate = pathlib.Path(__file__).with_name(f"hold-{ground_truth // 4 + 1}")
    while gate.exists():
        gate.with_suffix(".reached").touch()
        time.sleep(0.05)
    return zlib.crc32(solution_str.encode()) % 100 / 100
"""
SETTINGS = {
    f"{R}.tensor_model_parallel_size": 2,
    "reward.timeout": 600,
    "reward.num_workers": 2,
    "trainer.nnodes": 2,
    "trainer.save_freq": 1,
    "trainer.heartbeat_timeout": 8,
}


class Cluster:
    """Two machines that share their files, except that the second cannot see into `private`."""

    def __init__(self, head, worker, folder, scratch):
        self.head, self.worker, self.folder, self.private = head, worker, folder, folder / "private"
        self.private.mkdir()
        head.link(worker)
        # With this file in its home folder, `ray start` asks for no cloud metadata.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {"HOME": str(folder), "RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0"}
        self.env |= {"RAY_AUTH_MODE": "disabled", "RAY_enable_worker_prestart": "0"}

    def start_ray(self, machine, *options, cpus=1):
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.private]
        role = ["--head", "--port=6379"] if machine is self.head else [f"--address={HEAD}"]
        command = [
            RAY,
            "start",
            *role,
            f"--node-ip-address={machine.address}",
            f"--num-cpus={cpus}",
            *options,
        ]
        command += [f"--object-store-memory={80 << 20}"]
        log = self.folder / "ray.log"
        status = machine.start([*hide * (machine is self.worker), *command], log, self.env).wait(240)
        assert status == 0, log.read_text()

    def launch(self, run):
        log, env = run.folder / "log", self.env | {"RAY_ADDRESS": HEAD}
        return self.head.start([*COMMAND, *run.arguments], log, env, cwd=run.folder), log


@pytest.fixture
def cluster(tmp_path):
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as scratch, Machine() as head, Machine(head) as worker:
        yield Cluster(head, worker, tmp_path, scratch)


def hold(run, steps):
    for step in steps:
        (run.folder / f"hold-{step}").touch()


def reach(run, step, log):
    marks = run.folder / f"hold-{step}.reached", run.output / f"global_step_{step - 1}"
    wait_until(lambda: all(mark.exists() for mark in marks), explain=log.read_text)


def await_line(log, *words, count=1):
    def found():
        return sum(all(word in line for word in words) for line in log.read_text().splitlines()) >= count

    wait_until(found, explain=log.read_text)


def test_a_job_on_two_ray_nodes_survives_a_cut_a_freeze_and_a_kill(cluster, tmp_path, tiny_llama):
    head, worker = cluster.head, cluster.worker
    cluster.start_ray(head, "--include-dashboard=false")
    cluster.start_ray(worker)
    for name, change, words in [
        ("large", {"trainer.n_gpus_per_node": 2}, "2 node(s), with 1, 1 CPUs"),
        ("unshared", {"data.val_files": "../private/val.jsonl"}, "(192.0.2.2) lacks ../private/val.jsonl"),
    ]:
        (cluster.private / "val.jsonl").touch()
        job, log = cluster.launch(Run(tmp_path / name, tiny_llama, SETTINGS | change))
        assert job.wait(240) == 1
        assert words in log.read_text()

    run = Run(tmp_path / "job", tiny_llama, SETTINGS | {"trainer.total_training_steps": 4}, GATED)
    hold(run, (2, 3, 4))
    job, log = cluster.launch(run)
    for step, trouble, words in [
        (2, lambda: worker.set_link("down"), ("No heartbeat", "rank 1 on", "(192.0.2.2) in phase")),
        (3, lambda: head.ranks()[0].suspend(), ("No heartbeat", "rank 0 on", "(192.0.2.1) in phase")),
        (4, lambda: worker.ranks()[1].kill(), ("Lost rank 1 on", "(192.0.2.2) in phase", "Killed")),
    ]:
        reach(run, step, log)
        trouble()
        await_line(log, *words)
        worker.set_link("up")
        await_line(log, f"Restart {step - 1} of 3")
        (run.folder / f"hold-{step}").unlink()
    assert job.wait(240) == 0, log.read_text()
    assert "Traceback" not in log.read_text()
    assert [log.read_text().count(f"step:{step} - critic/score") for step in run.metrics] == [1] * 4
    assert json.loads((run.output / "layout.json").read_text())["tensor"] == 2
    commands = [" ".join(process.cmdline()) for machine in (head, worker) for process in machine.processes()]
    assert not [command for command in commands if "trainer" in command]


def test_torchrun_on_two_nodes_names_a_killed_rank_and_restarts(cluster, tmp_path, tiny_llama):
    run, log = Run(tmp_path / "job", tiny_llama, SETTINGS, GATED), tmp_path / "log"
    hold(run, [2])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=192.0.2.1:29400", "--rdzv-id=job"]
    jobs = [
        machine.start(
            [
                *torchrun,
                f"--local-addr={machine.address}",
                f"--rdzv-conf=is_host={machine is cluster.head}",
                *COMMAND[1:],
                *run.arguments,
            ],
            log,
        )
        for machine in (cluster.head, cluster.worker)
    ]
    reach(run, 2, log)
    cluster.worker.ranks()[1].kill()
    await_line(log, "No heartbeat", "rank 1 on", "(192.0.2.2) in phase")
    (run.folder / "hold-2").unlink()
    assert [job.wait(240) for job in jobs] == [0, 0], log.read_text()
    assert [log.read_text().count(f"step:{step} - critic/score") for step in run.metrics] == [1, 1]
    cluster.head.assert_empty()
    cluster.worker.assert_empty()
