"""Run a program on every rank until it ends, and again after a rank is lost."""

import os
import re
import signal
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import ray
import torch.distributed as dist

from sharding.errors import LAUNCHED, UserError, brief
from sharding.launch.cluster import Host, Shape, assign, reserve
from sharding.links import LOOPBACK, START_SECONDS, host_store
from sharding.watch import Judge

_FORWARDED = re.compile(
    "HF_|TRANSFORMERS_|TOKENIZERS_|WANDB_|TENSORBOARD_|NCCL_|GLOO_|(PY)?TORCH_|PYTHONPATH"
    "|HOTBUNK_KERNELS|VLLM_API_KEY|TRITON_|TORCHINDUCTOR_|TORCHDYNAMO_|CUBLAS_|CUDA_LAUNCH_BLOCKING"
)
_SOURCE = Path(__file__).resolve().parents[2]
_PRELUDE = f"""import sys
sys.path[:1] = {{{str(_SOURCE)!r}}} - set(sys.path)  # The working folder may hold a user's own rollout.py.
for stream in sys.stdout, sys.stderr:
    stream.reconfigure(line_buffering=True, write_through=False)
"""
_BUSY_SECONDS = 30.0  # For room on a cluster that is large enough.
_KILL_SECONDS = 5.0


class Stop(Protocol):
    number: int  # The signal that asks for a stop, or 0.

    def raise_if_asked(self) -> None: ...


class _Lost(Exception):
    pass


@dataclass(frozen=True)
class Job:
    code: str  # What each rank runs, with `payload` on its stdin.
    payload: bytes
    paths: dict[str, str]  # Every node needs these. Each maps to the key that names it.
    shape: Shape
    max_restarts: int
    heartbeat_timeout: float
    stall_timeout: float
    restarts_key: str = "trainer.max_restarts"

    def run(self, stop: Stop) -> int:
        """The exit status."""
        variables = {name: value for name, value in os.environ.items() if _FORWARDED.match(name)}
        variables |= {LAUNCHED: "1", "HOTBUNK_JOB_ID": uuid.uuid4().hex}
        for restart in range(self.max_restarts + 1):
            if restart:
                _write(2, f"Restart {restart} of {self.max_restarts}, once there is room for every rank.\n")
            try:
                patience = self.stall_timeout if restart else _BUSY_SECONDS
                variables["TORCHELASTIC_RESTART_COUNT"] = str(restart)
                with reserve(self.shape, patience, stop.raise_if_asked) as hosts:
                    return self._attempt(hosts, variables, stop)
            except _Lost as loss:
                _write(2, f"{loss}\n")
            except ray.exceptions.RayError as error:
                _write(2, f"Ray lost a node while starting the ranks: {brief(error)}.\n")
            stop.raise_if_asked()
        raise UserError(
            f"The job has used up {self.restarts_key}={self.max_restarts}. "
            "Mend the cause above, and give the command again to resume."
        )

    def _attempt(self, hosts: list[Host], variables: dict[str, str], stop: Stop) -> int:
        here = ray.util.get_node_ip_address()
        store = host_store(LOOPBACK if all(host.address == here for host in hosts) else here)
        variables |= {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port)}
        variables["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # No rank hosts it.
        plan = assign(hosts, self.shape.per_node, here)
        for host, _ in plan:
            asked = host.actor.lacks.remote(str(_SOURCE / "sharding"), self.paths, (store.host, store.port))
            if missing := ray.get(asked, timeout=START_SECONDS):
                raise UserError(f"Node {host.name} lacks {'; '.join(missing)}. Every node needs the same.")
        for host, environments in plan:
            host.actor.start.remote(
                _PRELUDE + self.code, self.payload, [variables | own for own in environments]
            )
        judge = Judge(
            [host.name for host, ranks in plan for _ in ranks], self.heartbeat_timeout, self.stall_timeout
        )
        ranks = _Ranks([host for host, _ in plan], self.shape.per_node)
        try:
            return self._supervise(ranks, judge, store, stop)
        finally:
            ranks.kill()

    def _supervise(self, ranks: "_Ranks", judge: Judge, store: dist.Store, stop: Stop) -> int:
        while True:
            ranks.poll(stop.number)
            verdict = judge.consult(store)
            if verdict and verdict.speaker is None:
                raise _Lost(verdict.text)
            if verdict or all(report.state == "done" for report in judge.reports):
                break
            for rank, code in ranks.codes.items():
                if judge.reports[rank].state != "done":
                    stop.raise_if_asked()
                    how = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
                    text = f"Lost {judge.name([rank])}: {how}."
                    raise UserError(text) if code > 0 and not judge.reports[rank].beat else _Lost(text)
        deadline = time.monotonic() + self.heartbeat_timeout
        while len(ranks.codes) < len(judge.reports) and time.monotonic() < deadline:
            ranks.poll(0)
        return max(1, ranks.codes.get(verdict.speaker or 0, 1)) if verdict else 0


class _Ranks:
    """Never waits for long on one node, which may be cut off."""

    def __init__(self, hosts: list[Host], per_node: int) -> None:
        self.codes: dict[int, int] = {}  # Of the ranks that have ended.
        self._hosts, self._per_node, self._sent = hosts, per_node, 0
        self._asked = {host.actor.poll.remote(): number for number, host in enumerate(hosts)}

    def poll(self, send: int) -> None:
        if send and send != self._sent:
            self._sent = send
            self._asked |= {host.actor.poll.remote(send): n for n, host in enumerate(self._hosts)}
        for answer in ray.wait(list(self._asked), num_returns=len(self._asked), timeout=0.5)[0]:
            number = self._asked.pop(answer)
            try:
                codes, outputs = ray.get(answer)
            except ray.exceptions.RayError:  # The ranks die with their actor.
                codes, outputs = [-signal.SIGKILL] * self._per_node, []
            self.codes |= {
                r: code for r, code in enumerate(codes, number * self._per_node) if code is not None
            }
            for descriptor, output in enumerate(outputs, 1):
                _write(descriptor, output)
            if None in codes and number not in self._asked.values():
                self._asked[self._hosts[number].actor.poll.remote()] = number

    def kill(self) -> None:
        deadline = time.monotonic() + _KILL_SECONDS
        while self._asked and time.monotonic() < deadline:
            self.poll(signal.SIGKILL)


def _write(descriptor: int, data: str | bytes) -> None:
    stream = sys.stdout if descriptor == 1 else sys.stderr
    with suppress(OSError):  # The run goes on when its reader goes away.
        stream.buffer.write(data.encode() if isinstance(data, str) else data)
        stream.flush()
