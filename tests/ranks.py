"""Runs a function on several gloo ranks. They are forked from a warm server, so they start at once."""

import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "trainer.loop",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen2.modeling_qwen2",
        "torch._dynamo",
        "pytest",
    ]
)


def on_ranks(count, function, *arguments, seconds=600):
    """Each rank's result. The function, which must be importable, sees what torchrun would have set up."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    env = os.environ | {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    processes, pending, results = [], {}, [None] * count
    try:
        for rank in range(count):
            ours, theirs = _CONTEXT.Pipe()
            own = env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(_CONTEXT.Process(target=_run, args=(theirs, own, function, arguments)))
            processes[-1].start()
            theirs.close()
            pending[ours] = rank
        while pending:
            ready = wait(pending, timeout=seconds)
            assert ready, f"Ranks {sorted(pending.values())} did not finish"
            rank = pending.pop(ready[0])
            error, results[rank] = ready[0].recv()
            assert error is None, f"Rank {rank} failed:\n{error}"
            ready[0].close()
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
        del store


def _run(pipe, env, function, arguments):
    os.environ.update(env)
    torch.set_num_threads(1)
    try:
        pipe.send((None, function(*arguments)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    pipe.poll(600)  # A tensor in the result is fetched from this process.
