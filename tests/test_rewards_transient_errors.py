"""HTTP errors of a judge, as the real client libraries raise them against a loopback server."""

import asyncio
import threading
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import openai
import pytest
import requests
import urllib3
from test_rewards import bench, outcomes

from trainer.rewards.pool import compute_retry_delay
from trainer.rewards.transient_errors import get_retry_delay, is_transient_error

__all__ = ["bench"]  # A fixture.


class JudgeHandler(BaseHTTPRequestHandler):
    """`/429/2` answers 429 twice and then 200. Without a count, it always answers the status."""

    def do_GET(self):
        status, _, count = self.path[1:].partition("/")
        self.server.request_counts[self.path] += 1
        has_recovered = count.isdigit() and self.server.request_counts[self.path] > int(count)
        self.send_response(200 if has_recovered else int(status))
        self.send_header("Retry-After", "0.25")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), JudgeHandler) as server:
        server.request_counts = Counter()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def call_with_requests(url):
    requests.get(url).raise_for_status()


def call_with_httpx(url):
    httpx = pytest.importorskip("httpx")
    httpx.get(url, verify=False).raise_for_status()


def call_with_aiohttp(url):
    async def send_request():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(url)

    asyncio.run(send_request())


def call_with_openai(url):
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        client.models.list()


def capture_error(call, url):
    try:
        call(url)
    except Exception as error:
        return error
    pytest.fail(f"The request to {url} succeeded.")


@pytest.mark.parametrize(
    "call", [call_with_requests, call_with_httpx, call_with_aiohttp, call_with_openai, urllib.request.urlopen]
)
def test_only_the_status_of_an_overloaded_service_is_transient(judge, call):
    for status, expected in {429: True, 503: True, 502: True, 400: False, 500: False}.items():
        error = capture_error(call, f"{judge.url}/{status}")
        assert is_transient_error(error) == expected, status
        assert get_retry_delay(error) == 0.25


def test_exhausted_retries_of_requests_are_transient(judge):
    with requests.Session() as session:
        retry = urllib3.Retry(total=0, status_forcelist=[429, 500])
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        assert is_transient_error(capture_error(session.get, f"{judge.url}/429"))
        assert not is_transient_error(capture_error(session.get, f"{judge.url}/500"))


def test_causes_and_exception_groups_are_inspected(judge):
    rate_limit = capture_error(call_with_requests, f"{judge.url}/429")
    wrapper = RuntimeError("The judge failed.")
    wrapper.__cause__ = rate_limit
    assert is_transient_error(ExceptionGroup("tasks", [wrapper, ConnectionResetError()]))
    assert not is_transient_error(ExceptionGroup("tasks", [wrapper, KeyError()]))

    cycle = ValueError()
    cycle.__cause__ = KeyError()
    cycle.__cause__.__cause__ = cycle
    assert not is_transient_error(cycle)


def test_the_retry_delay_doubles_and_follows_retry_after():
    for attempt, minimum in enumerate((0.5, 1, 2)):
        assert minimum <= compute_retry_delay(attempt, 0) <= 1.5 * minimum
    assert 20 <= compute_retry_delay(0, 20) <= 30
    assert compute_retry_delay(5000, 0) == compute_retry_delay(0, 3600) == 60


def test_an_overloaded_judge_is_retried_and_then_excluded(bench, judge):
    source = f"""
        import urllib.request
        def compute_score(solution_str):
            return urllib.request.urlopen({judge.url!r} + solution_str).status
    """
    bench.start(source, "reward.num_workers=1")
    paths = ["/429/2", "/503/1", "/429", "/503", "/400"]
    assert outcomes(bench.grade(*paths)) == [200, 200, "system", "system", "response"]
    assert [judge.request_counts[path] for path in paths] == [3, 2, 3, 3, 1]
