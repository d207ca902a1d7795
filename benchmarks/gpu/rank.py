"""One rank of a two-rank part: `python -m gpu.rank KILL_STEP key=value ...`, in the part's directory."""

import faulthandler
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

from gpu.bench import append_result
from gpu.fallback import disable_failed_features
from rollout.compiler import CompiledLayer
from rollout.graphs import Graphs
from trainer.main import main
from trainer.updates import ActorUpdate


def run_rank(kill_step: int, overrides: list[str]) -> int:
    """Train, and return the exit status. Rank 1 is killed as the update of `kill_step` starts."""
    disable_failed_features()
    rank = int(os.environ["RANK"])
    run_update = ActorUpdate.run
    run_graph = Graphs.run
    replay_count = 0

    def run_update_or_kill(update, training_batch, *arguments):
        if rank == 1 and training_batch.step == kill_step:
            while not any(Path("run").glob("global_step_*/checkpoint.json")):  # A thread is writing it.
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        return run_update(update, training_batch, *arguments)

    def count_replay(*arguments):
        nonlocal replay_count
        replay_count += 1
        return run_graph(*arguments)

    with patch.object(ActorUpdate, "run", run_update_or_kill), patch.object(Graphs, "run", count_replay):
        exit_status = main(overrides)
    if rank == 0:
        append_result(Path.cwd(), "figures", "graph replays", replay_count)
        append_result(Path.cwd(), "figures", "compile failures", int(CompiledLayer.failed))
    return exit_status


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    sys.exit(run_rank(int(sys.argv[1]), sys.argv[2:]))
