"""Gives each part a process and a deadline, so that a crash or a hang costs only that part."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpu.plan import Card, Part
from gpu.report import Report, read_results

# Libraries probe for features with calls that fail, and our own code checks every return code.
# By default the sanitizer gives up on a process that is slow to reach its first CUDA call.
_MEMCHECK = "--tool memcheck --report-api-errors no --launch-timeout 0 --padding 32 --error-exitcode 1"


def run_parts(parts: list[Part], card: Card, scratch: Path, report: Report, end: float) -> None:
    """Run `parts` until the `time.monotonic` value `end`.

    Parts that mostly wait for compilers run side by side, where there are cores and memory for it.
    """
    slots = 2 * len(os.sched_getaffinity(0)) if card.gigabytes >= 70 else 1
    running: list[Process] = []

    def wait_until_at_most(count: int) -> None:
        while len(running) > count:
            time.sleep(0.1)
            for process in [process for process in running if process.is_over()]:
                running.remove(process)
                process.close(report)

    try:
        for part in parts:
            wrapper = [_sanitizer(), *_MEMCHECK.split()] if part.sanitized and card.is_gpu else []
            if card.is_gpu and card.gigabytes < part.gigabytes:
                report.add(part, "not for this card", f"It needs {part.gigabytes} GB.")
            elif part.ampere and not card.ampere:
                report.add(part, "not for this card", "It needs Ampere or later.")
            elif None in wrapper:
                report.add(part, "not run", "compute-sanitizer is not on the PATH.")
            elif time.monotonic() > end:
                report.add(part, "not run", "No time was left.")
            else:
                running.append(process := Process(part, card, scratch / part.name, wrapper))
                wait_until_at_most(1 if part.alone else slots)
                process.release(min(card.timeout_factor * part.deadline, end - time.monotonic()))
        wait_until_at_most(0)
    finally:
        for process in running:
            process.close(report)


def _sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


class Process:
    """Does its imports at once, while the part before it runs, and all else after `release`."""

    def __init__(self, part: Part, card: Card, folder: Path, wrapper: list) -> None:
        self._part, self._folder, self._seconds, self._start = part, folder, None, time.monotonic()
        env = os.environ | part.env
        if not card.is_gpu:  # Triton reads this when it is imported, which is before any test can set it.
            env["TRITON_INTERPRET"] = "1"
        if not card.is_gpu and part.interpreted:
            env["HOTBUNK_KERNELS"] = "triton"
        if not part.alone:
            env |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        folder.mkdir()
        device = "cuda" if card.is_gpu else "cpu"
        command = [*wrapper, sys.executable, "-um", "gpu.bench", device, folder, *part.call]
        with (folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def release(self, seconds: float) -> None:
        self._seconds, self._start = seconds, time.monotonic()
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(b"%f" % seconds)

    def is_over(self) -> bool:
        if self._seconds is None:
            return False
        return self._process.poll() is not None or time.monotonic() - self._start > self._seconds

    def close(self, report: Report) -> None:
        code = self._process.poll()
        with suppress(ProcessLookupError):  # Its children too, which could hold memory on the card.
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A process that hangs in the driver cannot be killed.
            self._process.wait(10)
        why = "It was stopped unfinished." if code is None else f"Its exit status was {code}." if code else ""
        log, seconds = (self._folder / "log").read_text("utf-8", "replace"), time.monotonic() - self._start
        report.add(self._part, "failed" if why else "passed", why, read_results(self._folder), seconds, log)
