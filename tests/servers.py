"""Servers on loopback, started as `python -m rollout.serve` would, or as the ranks of torchrun."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import openai
import psutil
from namespaces import wait_until
from ranks import on_ranks
from safetensors.torch import save

from rollout.serve import main

KEY = "secret"
CONTROLLED = ["--api-key", KEY, "--enable-sleep-mode", "--enable-weight-updates"]


class Server:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False
        )
        self.client = self.connect(openai.OpenAI, openai.DefaultHttpxClient)

    def connect(self, kind=openai.AsyncOpenAI, transport=openai.DefaultAsyncHttpxClient):
        return kind(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            timeout=600,
            http_client=transport(trust_env=False),
        )

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return float(next(line for line in lines if line.startswith(f"hotbunk_{name} ")).split()[1])

    def wait_until_idle(self):
        wait_until(lambda: self.metric("open_sequences") == self.metric("used_blocks") == 0, 60)

    def push(self, weights, version):
        return self.http.put(f"/weights?version={version}", content=serialised(weights))

    def process(self):
        [owner] = [
            child
            for child in psutil.Process().children(recursive=True)
            if child.status() != "zombie"
            and any(c.status == "LISTEN" and c.laddr.port == self.port for c in child.net_connections())
        ]
        return owner


def serialised(weights):
    return save({name: weight.detach().clone() for name, weight in weights.items()})


@contextmanager
def serving(model, *flags, ranks=1, port=0):
    """Leaving it checks that SIGTERM ends every rank cleanly."""
    with socket.create_server(("127.0.0.1", port)) as probe:
        server = Server(probe.getsockname()[1])
    arguments = [model, "--port", server.port, "--device=cpu", "--dtype=float32", "--served-model-name=tiny"]
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(on_ranks, ranks, main, list(map(str, [*arguments, *flags])))
        while not (server.is_up() or ending.done()):
            time.sleep(0.05)
        assert not ending.done(), ending.result()
        try:
            yield server
        finally:
            if not ending.done():
                server.process().terminate()
            assert ending.result() == [0] * ranks
