"""F41, and the launcher on one machine."""

import itertools
import os
import signal
import sys
import time

import pytest
from namespaces import Machine, lines, wait_until
from runs import ROOT, M, R, Run, write_rows
from tiny import make_model

from sharding.errors import UserError
from sharding.launch.cluster import Host, Shape, assign, choose_shape

COMMAND = [sys.executable, "-m", "trainer.main"]
TWO = {"trainer.n_gpus_per_node": 2}


def test_ranks_follow_nodes_and_devices_in_any_order_of_bundles(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    gpus = {"192.0.2.1": ["10", "2"], "192.0.2.2": ["1", "0"], "192.0.2.3": ["4", "7"]}
    for hosts in itertools.permutations(
        Host(None, address, address, ids, 16) for address, ids in gpus.items()
    ):
        ranks = [(host, env) for host, envs in assign(list(hosts), 2, here="192.0.2.2") for env in envs]
        assert [env["RANK"] for _, env in ranks] == list("012345")
        assert [
            (host.address[-1], env["CUDA_VISIBLE_DEVICES"].split(",")[int(env["LOCAL_RANK"])])
            for host, env in ranks
        ] == [("2", "0"), ("2", "1"), ("1", "2"), ("1", "10"), ("3", "4"), ("3", "7")]
        assert {(env["WORLD_SIZE"], env["OMP_NUM_THREADS"]) for _, env in ranks} == {("6", "8")}


CLUSTER = [{"CPU": 4.0}, {"CPU": 64.0, "GPU": 8.0}, {"CPU": 64.0, "GPU": 4.0}]


@pytest.mark.parametrize(
    ("asked", "shape"),
    [
        ((1, None, "auto"), Shape(1, 8, "GPU")),
        ((2, None, "auto"), Shape(2, 4, "GPU")),
        ((2, 2, "cuda"), Shape(2, 2, "GPU")),
        ((3, None, "cpu"), Shape(3, 1, "CPU")),
    ],
)
def test_what_is_left_open_comes_from_the_cluster(asked, shape):
    assert choose_shape(*asked, CLUSTER) == shape


@pytest.mark.parametrize("asked", [(2, 6, "auto"), (3, None, "auto"), (4, 1, "cuda")])
def test_an_impossible_request_is_refused_with_what_there_is(asked):
    with pytest.raises(UserError, match=r"3 node\(s\), with 8, 4, 0 GPUs"):
        choose_shape(*asked, CLUSTER)


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("sharding.launch.cluster.start_local", lambda _: pytest.fail("Ray was started"))


TORCHRUN = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "RANK": "0"}


@pytest.mark.parametrize(
    ("settings", "env", "words"),
    [
        ({"trainer.nnodes": 2}, {}, "RAY_ADDRESS"),
        ({"trainer.n_gpus_per_node": 999, "trainer.device": "cuda"}, {}, "more than there is: 1 node"),
        (TWO | {f"{R}.tensor_model_parallel_size": 4}, {}, "2 rank(s)"),
        ({"trainer.n_gpus_per_node": 4}, TORCHRUN, "torchrun started 4 rank(s), 2 on this node"),
        (TWO | {"trainer.nnodes": 3}, TORCHRUN, "trainer.nnodes=3"),
    ],
)
def test_mistakes_are_found_before_ray(
    tmp_path, tiny_llama, no_ray, monkeypatch, capsys, settings, env, words
):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert Run(tmp_path, tiny_llama, settings).main() == 1
    assert words in capsys.readouterr().err


def test_one_rank_and_a_dry_run_need_no_ray(tmp_path, tiny_llama, no_ray, monkeypatch, capsys):
    for name in ("ray", "sharding.launch.cluster"):
        monkeypatch.setitem(sys.modules, name, None)
    Run(tmp_path, tiny_llama, {"trainer.n_gpus_per_node": 1, "trainer.total_training_steps": 1}).train()
    Run(tmp_path / "dry", tiny_llama, TWO | {"trainer.nnodes": 2, "trainer.dry_run": True}).train()
    assert Run(tmp_path, tiny_llama, TWO).main() == 1
    assert "hotbunk[ray]" in capsys.readouterr().err


RANK = """
import os, time
from sharding.world import join_world
with join_world("cpu") as world:
    os.write(1, f"ranks {world.gather(world.rank)}\\n".encode())
    while not os.path.exists("go"):
        time.sleep(0.05)
"""
LAUNCHER = f"""
import sys
import time
from sharding.launch import cluster, job
from sharding.signals import StopSignal
shape = cluster.Shape(1, 2, "CPU")
cluster.start_local(shape)
sys.exit(job.Job("exec(sys.stdin.read())", {RANK.encode()}, {{}}, shape, 0, 30, 900).run(StopSignal()))
"""
RECORD_HOSTS = """
import os, sys

def record(event, arguments):
    if event == "socket.getaddrinfo" or event == "socket.connect" and isinstance(arguments[1], tuple):
        with open(os.path.join(os.path.dirname(__file__), "hosts"), "a") as file:
            print(arguments[1][0] if event == "socket.connect" else arguments[0], file=file)

sys.addaudithook(record)
"""


@pytest.mark.long
def test_two_jobs_start_together_on_loopback_and_leave_nothing_behind(tmp_path):
    """One is killed outright, and the other finishes."""
    logs, home = [tmp_path / "killed.log", tmp_path / "finished.log"], tmp_path / "home"
    home.mkdir()
    (tmp_path / "sitecustomize.py").write_text(RECORD_HOSTS)
    env = {"HOME": str(home), "PYTHONPATH": str(tmp_path)}
    with Machine() as machine, Machine(machine) as neighbour:
        machine.link(neighbour)  # An outer address, which Ray would prefer.
        killed, finished = (
            machine.start([sys.executable, "-c", LAUNCHER], log, env, cwd=tmp_path) for log in logs
        )
        for log, job in zip(logs, (killed, finished), strict=True):
            wait_until(lambda: log.read_text().count("ranks") == 2 or job.poll() is not None)  # noqa: B023
        listening = {line.split()[3].rpartition(":")[0] for line in machine.run("ss", "-Hltn").splitlines()}
        assert listening - {"[::ffff:127.0.0.1]"} == {"127.0.0.1"}
        assert not [p for p in machine.processes() if "dashboard.py" in " ".join(p.cmdline())]
        killed.kill()
        (tmp_path / "go").touch()
        assert finished.wait(240) == 0
        assert lines(logs[1]) == ["ranks [0, 1]"] * 2
        machine.assert_empty()
    assert set((tmp_path / "hosts").read_text().split()) <= {"127.0.0.1", "localhost"}
    assert not list(home.iterdir())


@pytest.mark.long
def test_the_dapo_overrides_train_on_four_ranks(tmp_path):
    """Paths are relative, and the working folder has files that are named like our packages."""
    make_model(tmp_path / "MODEL")
    run = Run(tmp_path, None)
    run.output = tmp_path / "RUN_DIR"
    write_rows(tmp_path / "TRAIN.jsonl", 8)
    write_rows(tmp_path / "VAL.jsonl", 2, first=100)
    for name in ("rollout", "sharding"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('this file belongs to the user')")
    overrides = [
        *(ROOT / "tests/dapo_overrides.txt").read_text().split(),
        "custom_reward_function.path=reward.py",
    ]
    with Machine() as machine:
        status = machine.start([*COMMAND, *overrides], tmp_path / "log", cwd=tmp_path).wait(600)
        output = "\n".join(lines(tmp_path / "log"))
        assert status == 0, output
        machine.assert_empty()
    assert output.startswith("No GPU was found, so the 4 ranks run on CPUs.\nNo effect here")
    assert output.count("step:2 - critic/score/mean") == output.count("Finished 2 steps") == 1
    assert '"world_size": 4' in (run.output / "layout.json").read_text()
    assert run.metrics[2]["actor/grad_norm"] > 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("library", "ending"),
    [
        ("import absent", "Error: actor_rollout_ref.model.external_lib"),
        (
            "import os, trainer.step\nif os.environ['RANK'] == '1': trainer.step.Stepper.run = None",
            "TypeError",
        ),
    ],
    ids=["a mistake on every rank", "a bug on one"],
)
def test_an_error_that_would_repeat_is_shown_once_and_not_retried(tmp_path, tiny_llama, library, ending):
    (tmp_path / "library.py").write_text(library)
    run = Run(tmp_path, tiny_llama, TWO | {f"{M}.external_lib": "library"})
    with Machine() as machine:
        assert machine.start([*COMMAND, *run.arguments], tmp_path / "log", cwd=tmp_path).wait(600) == 1
        machine.assert_empty()
    output = (tmp_path / "log").read_text()
    assert output.count(ending) == 1
    assert ending in output.splitlines()[-1]
    assert output.count("Traceback") == output.count("This error is from rank 1") == (ending == "TypeError")


HANGING = """
import pathlib, time, zlib

def compute_score(solution_str, ground_truth):
    if ground_truth == 5:
        pathlib.Path(__file__).with_name("hung").touch()
        time.sleep(600)
    return zlib.crc32(solution_str.encode()) % 100
"""


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_process_group_saves(tmp_path, tiny_llama, number):
    """As from a terminal or a scheduler. A second SIGINT, with a frozen rank, exits at once."""
    run, log = Run(tmp_path, tiny_llama, TWO | {"reward.timeout": 600}, HANGING), tmp_path / "log"
    with Machine() as machine:
        job = machine.start([*COMMAND, *run.arguments], log)
        wait_until((tmp_path / "hung").exists, explain=log.read_text)
        if number == signal.SIGINT:
            machine.ranks()[1].suspend()
        os.killpg(job.pid, number)
        wait_until(lambda: "Stopping" in log.read_text())
        if number == signal.SIGINT:
            time.sleep(1)
            os.killpg(job.pid, number)
        assert job.wait(240) == 128 + number
        machine.assert_empty()
    assert log.read_text().count("Stopping") == 1
    assert "heartbeat" not in log.read_text()
    assert (run.output / "global_step_1").exists() == (number == signal.SIGTERM)
