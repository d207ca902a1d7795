"""Loads a user's Python file by path, so that its name cannot clash with ours or a library's.

Graders load this module by path too, so it imports only the standard library.
"""

import hashlib
import importlib
import inspect
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

# Imported under the plugin's generated module name by a child process that was not forked.
_IMPORT_STUB = """from pathlib import Path

from trainer.turns.verl_classes import provide_verl_classes

provide_verl_classes()
__file__ = {file!r}
exec(compile(Path(__file__).read_bytes(), __file__, "exec"))
"""

# The content of plugin files by path, decoded as Latin-1 so that JSON holds every byte. A worker that starts
# later in a run gets the first worker's `loaded_sources` as its `pinned_sources`, and ignores later edits.
loaded_sources: dict[str, str] = {}
pinned_sources: dict[str, str] = {}


class PluginError(ValueError):
    """Names a cause and a remedy, like `UserError`."""


def load_module(path: str) -> ModuleType:
    """Run `file.py`, `file://file.py` or `pkg://package.module` once per process, and return it."""
    _make_importable(Path.cwd())
    try:
        if path.startswith("pkg://"):
            dotted = path.removeprefix("pkg://").removesuffix(".py").replace("/", ".")
            return importlib.import_module(dotted)
        return _load_file(Path(path.removeprefix("file://")).expanduser().resolve())
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"The plugin {path} cannot be loaded: {_explain(error)}") from error


def load_object(path: str, name: str) -> Any:
    module = load_module(path)
    if hasattr(module, name):
        return getattr(module, name)
    public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    if close := get_close_matches(name, public, n=1, cutoff=0.5):
        raise PluginError(f"The plugin {path} has no {name!r}. Did you mean {close[0]!r}?")
    remedy = f"Define it, or name one of: {', '.join(public)}." if public else "Define it there."
    raise PluginError(f"The plugin {path} has no {name!r}. {remedy}")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """An annotation may name what only a type checker imports."""
    if sys.version_info < (3, 14):  # `make gpu-check` on a machine's own Python.
        return inspect.signature(function)
    import annotationlib

    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def describe(function: Callable[..., Any]) -> dict[str, Any]:
    """The fields of a `styles.Signature`."""
    parameters = signature_of(function).parameters.values()
    single = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in single if p.kind != p.KEYWORD_ONLY],
        "keywords": [p.name for p in single if p.kind != p.POSITIONAL_ONLY],
        "required": [p.name for p in single if p.default is p.empty],
        "any_positional": any(p.kind == p.VAR_POSITIONAL for p in parameters),
        "any_keyword": any(p.kind == p.VAR_KEYWORD for p in parameters),
        "is_async": any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
    }


def _load_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise PluginError(
            f"The plugin file {file} does not exist. Give the path of a Python file, absolute or "
            "relative to the working folder, or pkg://package.module."
        )
    name = f"hotbunk_plugin_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    _make_importable(file.parent)
    if multiprocessing.get_start_method(allow_none=True) != "fork":
        _write_import_stub(name, file)
    loader = SourceFileLoader(name, str(file))
    spec = spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    # Registered before it runs, because dataclasses and pickle look a module up by name.
    module = sys.modules[name] = module_from_spec(spec)
    try:
        source = pinned_sources.get(str(file)) or file.read_bytes().decode("latin-1")
        loaded_sources[str(file)] = source
        exec(compile(source.encode("latin-1"), str(file), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _write_import_stub(module_name: str, file: Path) -> None:
    """Let `spawn` and `forkserver` children, which inherit `sys.path`, unpickle the plugin's functions."""
    cache_directory = file.parent / "__pycache__"
    temporary_file = cache_directory / f"{module_name}.{os.getpid()}.tmp"
    with suppress(OSError):  # A plugin in a read-only directory still loads.
        cache_directory.mkdir(exist_ok=True)
        temporary_file.write_text(_IMPORT_STUB.format(file=str(file)), encoding="utf-8")
        temporary_file.replace(cache_directory / f"{module_name}.py")
        _make_importable(cache_directory)


def _make_importable(folder: Path) -> None:
    # Last on the path, so that a neighbour called math.py or rollout.py shadows nothing.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _explain(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__} at {error.filename}:{error.lineno}: {error.msg}. Fix that line."
    frames = traceback.extract_tb(error.__traceback__)
    # The first module-level frame is the plugin's own line, however deep the error arose.
    place = next((f" at {f.filename}:{f.lineno}" for f in frames if f.name == "<module>"), "")
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    missing = isinstance(error, ImportError)
    remedy = "Install what is missing, or correct the name." if missing else "Fix that line."
    return f"{type(error).__name__}{place}: {cause}. {remedy}"
