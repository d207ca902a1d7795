"""The program of a grader process: load the reward functions, then answer calls to them.

It is run by file path, and but for tools imports none of our packages. It therefore starts without torch,
and a user's own `trainer.py` cannot break it. Requests arrive pickled. Replies are lines of JSON, so
nothing that a plugin returns can run code in the trainer.
"""

import asyncio
import atexit
import gc
import inspect
import io
import json
import math
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

HEADER_BYTES = 8

_HERE = Path(__file__).resolve().parent
_OUR_PACKAGES = ("algorithms", "configs", "rollout", "sharding", "trainer")
_DEADLINE_TICKS = 20
_MAX_INTEGER_BITS = 14_000  # Python converts at most 4,300 digits to text, so JSON cannot hold more.


def _import_file(name: str, file: Path) -> ModuleType:
    spec = spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_transient_errors = _import_file("hotbunk_transient_errors", _HERE / "transient_errors.py")
is_connection_error: Callable[[BaseException], bool] = _transient_errors.is_transient_error


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)
        # A plugin's child that held the socket open would hide this process's death.
        self.socket.set_inheritable(False)
        os.register_at_fork(after_in_child=self.socket.close)

    def send(self, **message: Any) -> None:
        with suppress(ConnectionError):  # The trainer has exited, which the next `receive` reports.
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(HEADER_BYTES), "big")))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self.socket.recv(size - len(data))):
                raise EOFError
            data += chunk
        return data


class MemoryMonitor:
    """Measures the growth of this process since each function's first call, which may load a model."""

    def __init__(self) -> None:
        self._called_functions: set[str] = set()
        self._baseline_bytes = _read_private_bytes()

    def measure_growth(self, function_name: str) -> int:
        """Return the growth in bytes. Call it after each call of `function_name`."""
        private_bytes = _read_private_bytes()
        if function_name not in self._called_functions:
            self._called_functions.add(function_name)
            self._baseline_bytes = private_bytes
        return private_bytes - self._baseline_bytes


def _read_private_bytes() -> int:
    """Return the resident memory without mapped files. Importing psutil would slow every worker's start."""
    try:
        page_counts = Path("/proc/self/statm").read_bytes().split()
    except OSError:
        return 0
    return (int(page_counts[1]) - int(page_counts[2])) * os.sysconf("SC_PAGE_SIZE")


class Server:
    def __init__(self, channel: Channel, functions: Mapping[str, Callable[..., Any]], timeout: float) -> None:
        self._channel = channel
        self._functions = functions
        self._timeout = timeout
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._ticks_left: dict[int, int] = {}
        self._memory_monitor = MemoryMonitor()
        self._function_names: dict[int, str] = {}  # Of the calls in progress.

    def run(self) -> None:
        # The loop stops for each request, so a plain function is free to run a loop of its own.
        self._loop.add_reader(self._channel.socket, self._loop.stop)
        while True:
            self._loop.run_forever()
            number, payload = self._channel.receive()
            if payload:
                self._call(number, payload)
            elif number in self._tasks and payload is None:
                self._tasks[number].cancel()
            elif number in self._tasks:
                self._ticks_left[number] = _DEADLINE_TICKS

    def _call(self, number: int, payload: bytes) -> None:
        began = time.perf_counter()
        columns: dict[str, list[Any]] = {}
        metrics: dict[str, Any] = {}
        hooks = {
            "log_extra": lambda column, values: columns.setdefault(column, []).extend(values),
            "log_metric": lambda name, value: metrics.update({name: value}),
        }

        def answer(value: Any) -> None:
            result = plain({"value": value, "columns": columns, "metrics": metrics})
            self._send_result(number, event="returned", seconds=time.perf_counter() - began, **result)

        with self._reporting_errors(number):
            name, args, kwargs, hook_names = pickle.loads(payload)
            self._function_names[number] = name
            value = self._functions[name](*args, **kwargs, **{hook: hooks[hook] for hook in hook_names})
            if inspect.isawaitable(value):
                self._tasks[number] = self._loop.create_task(self._finish(number, value, answer))
                self._ticks_left[number] = _DEADLINE_TICKS
                self._watch(number)
            else:
                answer(value)

    async def _finish(self, number: int, value: Awaitable[Any], answer: Callable[[Any], None]) -> None:
        with self._reporting_errors(number):
            answer(await value)
        del self._tasks[number], self._ticks_left[number]

    def _watch(self, number: int) -> None:
        """Time an async call in ticks, so that a neighbour that blocks the loop costs it only one."""
        if number not in self._tasks:
            return
        if self._ticks_left[number]:
            self._ticks_left[number] -= 1
            self._loop.call_later(self._timeout / _DEADLINE_TICKS, self._watch, number)
        else:
            self._channel.send(event="timed out", number=number)
            self._tasks[number].cancel()

    @contextmanager
    def _reporting_errors(self, number: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Model-written code may well call exit().
            detail = _traceback_of(error)
            if is_connection_error(error):
                retry_delay = _transient_errors.get_retry_delay(error)
                self._send_result(number, event="disconnected", detail=detail, retry_delay=retry_delay)
            else:
                self._send_result(number, event="raised", detail=detail)

    def _send_result(self, number: int, **fields: Any) -> None:
        memory_growth = self._memory_monitor.measure_growth(self._function_names.pop(number, ""))
        self._channel.send(number=number, memory_growth=memory_growth, **fields)


def plain(value: Any) -> Any:
    """The nearest thing that JSON holds. Arrays, tensors and their scalars become lists and numbers."""
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        return math.inf
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        return plain(listed)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    try:
        return float(value) if hasattr(value, "__float__") else str(value)
    except (TypeError, ValueError, OverflowError):  # Such as a symbolic expression.
        return str(value)


def _traceback_of(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


class _UsersModulesFirst:
    """Lets a plugin import its own `configs` or `rollout`, although its folder is last on the path."""

    def __init__(self) -> None:
        self._ordinary_folders = set(sys.path)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _OUR_PACKAGES:
            return None
        return PathFinder.find_spec(name, [f for f in sys.path if f not in self._ordinary_folders])


def load_functions(plugins: ModuleType, path: str | None, names: list[str]) -> dict[str, Callable[..., Any]]:
    scorers = _import_file("hotbunk_scorers", _HERE / "scorers" / "__init__.py")

    def built_in(data_source: str, solution_str: str, ground_truth: Any) -> Any:
        return scorers.default_compute_score(data_source, solution_str, ground_truth)

    if path is None:
        return dict.fromkeys(names, built_in)
    import_module("hotbunk_scorers.verl_names").provide_reward_modules()
    sys.meta_path.insert(0, _UsersModulesFirst())
    functions = {name: plugins.load_object(path, name) for name in names}
    for name, function in functions.items():
        if not callable(function):
            raise ValueError(f"{name!r} in {path} is not a function. Name one.")
    return functions


def _set_default_start_method() -> None:
    """Fork by default, so that a plugin can run closures in children. It may still select another method."""
    set_start_method = multiprocessing.set_start_method
    set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda method, force=False: set_start_method(method, force=True)


def _flush_open_files() -> None:
    for instance in gc.get_objects():
        if type(instance) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(Exception):  # The file may be closed.
                instance.flush()


def _exit_worker() -> NoReturn:
    """Keep what the plugin wrote. A normal exit would wait for its threads, and can skip buffered files."""
    _flush_open_files()  # An exit handler may block until the worker is killed.
    atexit._run_exitfuncs()
    _flush_open_files()
    os._exit(0)


def main() -> None:
    # Python puts this folder first, where it would hide a plugin's own grader.py or pool.py.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _HERE]
    # An agent's calls to the policy must not go to a proxy.
    if (direct := os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")) != "*":
        os.environ["no_proxy"] = f"{direct},127.0.0.1".lstrip(",")
    asyncio.set_event_loop(asyncio.new_event_loop())  # verl's plugins expect `get_event_loop` to have one.
    _set_default_start_method()
    channel = Channel(int(sys.argv.pop()))
    path, names, timeout, pinned_sources = channel.receive()
    try:
        if names is None:
            sys.path.insert(0, str(_HERE.parents[1]))
            plugins = import_module("trainer.plugins")
            plugins.pinned_sources.update(pinned_sources)
            functions, signatures = import_module("trainer.turns.function_host").load(path)
        else:
            plugins = _import_file("hotbunk_plugins", _HERE.parent / "plugins.py")
            plugins.pinned_sources.update(pinned_sources)
            functions = load_functions(plugins, path, names)
            signatures = {name: plugins.describe(function) for name, function in functions.items()}
    except ValueError as error:
        channel.send(event="broken", detail=str(error))
        return
    channel.send(event="loaded", signatures=signatures, sources=plugins.loaded_sources)
    Server(channel, functions, timeout).run()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionResetError):  # The trainer has closed the channel.
        main()
    _exit_worker()
