"""Heartbeats, and the verdict on which rank has failed. Ranks and their launcher all judge alike."""

import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self

import psutil
import torch.distributed as dist

from sharding.errors import LAUNCHED, Interrupted, UserError, brief
from sharding.links import START_SECONDS
from sharding.sanitize import sanitize_text

_WAITING_IN = ("torch.distributed.distributed_c10d", "sharding.links", "sharding.pipeline")
_BEATS_PER_TIMEOUT = 15
_IDLE_BYTES = 16 << 10  # What a process may read and write between two beats while doing nothing.
_LINK_ERROR = re.compile(
    r"^Dist\w*Error|^AcceleratorError|\bgloo\b|\bNCCL\b|Connection (closed|reset) by peer"
)


class Report(NamedTuple):
    node: str
    beat: int = 0
    work: int = 0  # Grows when the rank gets something done.
    phase: str = "start"
    waiting: bool = False
    collectives: Mapping[str, int] = {}  # How many it has begun in each of its groups.
    # "stopped" is on purpose. "broken" is an error that the loss of another rank would explain.
    state: Literal["running", "done", "stopped", "crashed", "broken"] = "running"
    detail: str = ""  # The line that it is running, or its error.


class Verdict(NamedTuple):
    text: str
    speaker: int | None = None  # The rank whose own error ends the job. None if a restart may help.


class Judge:
    """Counts only the time in which it was looking, so neither its own pause nor another's clock matters."""

    def __init__(self, nodes: list[str], heartbeat_timeout: float, stall_timeout: float) -> None:
        self.reports = [Report(node) for node in nodes]
        self.interval = heartbeat_timeout / _BEATS_PER_TIMEOUT
        self._heartbeat, self._stall = heartbeat_timeout, stall_timeout
        self._silent = [0.0] * len(nodes)
        self._idle = self._failing = self._blocked = 0.0
        self._looked = time.monotonic()

    def consult(self, store: dist.Store) -> Verdict | None:
        """The first verdict that anyone reaches holds for all."""
        keys = [f"report/{rank}" for rank in range(len(self.reports))]
        if not store.check(keys):  # Reading would wait for the ranks that have yet to start.
            for key, report in zip(keys, self.reports, strict=True):
                store.compare_set(key, "", json.dumps(report))
        reports = [Report(*json.loads(text)) for text in store.multi_get(keys)]
        before, self._looked = self._looked, time.monotonic()
        if verdict := self.look(reports, min(self._looked - before, 2 * self.interval)):
            store.compare_set("verdict", "", json.dumps(verdict))
        return Verdict(*json.loads(store.get("verdict"))) if store.check(["verdict"]) else None

    def look(self, reports: list[Report], seconds: float) -> Verdict | None:
        pairs, self.reports = list(zip(self.reports, reports, strict=True)), reports
        for rank, (old, new) in enumerate(pairs):
            self._silent[rank] = (self._silent[rank] + seconds) * (old == new and new.state != "done")
        failed = {rank: r.state for rank, r in enumerate(reports) if r.state not in ("running", "done")}
        busy = self._busy()
        self._idle = (self._idle + seconds) * all(old.work == new.work and new.beat > 0 for old, new in pairs)
        self._failing += seconds * bool(failed)
        self._blocked = (self._blocked + seconds) * bool(failed and not busy)

        limit = self._heartbeat / 2 if "broken" in failed.values() else self._heartbeat
        overdue = [
            s / (limit if r.beat else START_SECONDS) for s, r in zip(self._silent, reports, strict=True)
        ]
        if max(overdue) > 1:
            lost = self.name([rank for rank, share in enumerate(overdue) if share > 0.5])
            return Verdict(
                f"No heartbeat for {max(self._silent):.0f} s from {lost}: dead, frozen or cut off."
            )
        if own := [rank for rank in failed if failed[rank] != "broken"]:
            # The others may be on their way to the same error, and saving as they go.
            patience = self._stall if failed[own[0]] == "stopped" else self._heartbeat
            ended = all(report.state != "running" for report in reports)
            if ended or self._blocked > self._heartbeat / 5 or self._failing > patience:
                alone = len(own) < len(reports) and reports[own[0]].detail
                return Verdict(f"This error is from {self.name(own[:1])}:" if alone else "", own[0])
        elif self._failing > self._heartbeat:
            first = min(failed)
            return Verdict(f"A link or device failed for {self.name([first])}: {reports[first].detail}.")
        if self._idle > self._stall and any(report.state == "running" for report in reports):
            stalled = f"No progress for {self._stall:g} s (trainer.stall_timeout)"
            if busy:
                return Verdict(f"{stalled} on {self.name(busy)}, stuck at {reports[busy[0]].detail}.")
            return Verdict(f"{stalled}. All ranks wait for each other, as does {self.name([0])}.")
        return None

    def name(self, ranks: list[int]) -> str:
        names = [f"rank {r} on node {self.reports[r].node} in phase {self.reports[r].phase}" for r in ranks]
        return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)

    def _busy(self) -> list[int]:
        """The running ranks that wait for no other. NCCL returns before a collective ends, so count them."""
        fewest: dict[str, int] = {}
        for group, count in (entry for report in self.reports for entry in report.collectives.items()):
            fewest[group] = min(count, fewest.get(group, count))
        return [
            rank
            for rank, r in enumerate(self.reports)
            if r.state == "running" and not r.waiting and r.collectives.items() <= fewest.items()
        ]


class Watch:
    """While entered, reports on this rank from a thread, and ends the process once the job is lost."""

    def __init__(self, store: dist.Store, rank: int, node: str, judge: Judge) -> None:
        self.polls = 0  # Looks at what the other ranks have posted.
        self._store, self._rank, self._judge = store.clone(), rank, judge
        self._report, self._phase = Report(node), "start"
        self._ticks = self._unanswered = 0
        self._seen = (0, 0, 0, "")
        self._starting = True
        self._ending: dict[str, str] = {}
        self._verdict: Verdict | None = None
        self._wake, self._over = threading.Event(), threading.Event()
        self._main = threading.get_ident()

    def progress(self, phase: str | None) -> None:
        self._ticks += 1
        self._phase = phase or self._phase
        self._starting &= phase is not None

    def __enter__(self) -> Self:
        for target in (self._beat, self._guard):
            threading.Thread(target=target, daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """A failing rank stays until the verdict. Were it to leave, the others would report it lost."""
        if error is None or isinstance(error, Interrupted | KeyboardInterrupt):
            self._ending = {"state": "stopped" if error else "done", "detail": ""}
        else:
            broken = _LINK_ERROR.search(f"{type(error).__name__}: {error}")
            state = "stopped" if isinstance(error, UserError) else "broken" if broken else "crashed"
            self._ending = {"state": state, "detail": sanitize_text(brief(error))}
            if state == "broken" and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's would come before the verdict.
        self._wake.set()
        self._over.wait()

    def _beat(self) -> None:
        while not self._over.is_set():
            self._report = self._observe()
            with suppress(dist.DistError):
                self._store.set(f"report/{self._rank}", json.dumps(self._report))
                if self._report.state == "done":
                    self._over.set()
                elif verdict := self._judge.consult(self._store):
                    self._obey(verdict)
                self._unanswered = 0
            if self._wake.wait(self._judge.interval):
                time.sleep(0.05)

    def _guard(self) -> None:
        """A call to the store over a cut link never returns, so another thread has to notice."""
        while not self._over.wait(self._judge.interval):
            self._unanswered += 1
            if self._unanswered > _BEATS_PER_TIMEOUT:
                self._judge.reports[self._rank] = self._report
                host = os.environ["MASTER_ADDR"]
                self._obey(Verdict(f"No answer from {host} reaches {self._judge.name([self._rank])}."))

    def _obey(self, verdict: Verdict) -> None:
        launched = LAUNCHED in os.environ  # The launcher reports a loss, and one rank its own error.
        if verdict.text and (verdict.speaker == self._rank or (verdict.speaker is None and not launched)):
            with suppress(OSError):
                os.write(2, f"{sanitize_text(verdict.text)}\n".encode())
        # The speaker may leave, and so break this rank's links, before this rank has read the verdict.
        own_end = self._ending.get("state") not in (None, "broken")
        if verdict.speaker == self._rank or (verdict.speaker is not None and own_end and not launched):
            return self._over.set()
        os._exit(1)  # The main thread may be in a collective that will never end.

    def _observe(self) -> Report:
        frame = sys._current_frames()[self._main]
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        io = psutil.Process().io_counters()
        moved = io.read_chars + io.write_chars
        polls, ticks, moved_before, line_before = self._seen
        # Libraries report no progress. A download shows as bytes moved, and tokenizing as another line.
        self._ticks += moved - moved_before > _IDLE_BYTES or (self._starting and line != line_before)
        self._seen = (self.polls, self._ticks, moved, line)
        groups: dict[Any, Any] = dist.distributed_c10d._world.pg_names.copy()
        return self._report._replace(
            beat=self._report.beat + 1,
            work=self._ticks,
            phase=self._phase,
            waiting=frame.f_globals.get("__name__") in _WAITING_IN
            or (self.polls > polls and self._ticks == ticks),
            collectives={n: g._get_sequence_number_for_group() for g, n in groups.items()},
            detail=line,
        )._replace(**self._ending)  # type: ignore[arg-type]
