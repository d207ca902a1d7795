"""Python functions as tools, in the process that runs them. It can be killed, whatever they do."""

import asyncio
import base64
import inspect
import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, update_wrapper
from typing import Any

from pydantic import TypeAdapter

from trainer.plugins import load_module, signature_of
from trainer.turns.module_state import ModuleState
from trainer.turns.verl_classes import ToolResponse, provide_verl_classes


def load(path: str) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
    """The tools of a file and their schemas, by name: those marked with `function_tool`, or all public."""
    provide_verl_classes()
    module = load_module(path)
    functions = dict.fromkeys(value for name, value in vars(module).items() if _is_function(name, value))
    own = [f for f in functions if f.__module__ == module.__name__ and not f.__name__.startswith("_")]
    if not (chosen := [function for function in functions if hasattr(function, "tool_options")] or own):
        raise ValueError("it defines no function")
    schemas = {schema["function"]["name"]: schema for schema in map(_schema, chosen)}
    if len(schemas) < len(chosen):
        raise ValueError("two of its tools have the same name")
    state = ModuleState(module)
    tools = {name: partial(_call_in_process, f, state) for name, f in zip(schemas, chosen, strict=True)}
    return dict(tools), schemas


def _is_function(name: str, value: Any) -> bool:
    """Some decorators, as `functools.cache`, return an object. Under another name it is a helper."""
    inner = inspect.getattr_static(value, "__wrapped__", None)
    return inspect.isfunction(value) or (inspect.isfunction(inner) and inner.__name__ == name)


def _schema(function: Any) -> dict[str, Any]:
    options = getattr(function, "tool_options", {})
    if schema := options.get("schema"):
        return schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True)
    call = signature_of(function)
    # pydantic takes only a plain function, and would resolve the type of its result, which is not needed.
    plain: Any = update_wrapper(lambda: None, function)
    plain.__annotations__ = {
        p.name: p.annotation for p in call.parameters.values() if p.annotation is not p.empty
    }
    plain.__signature__ = call
    try:
        signature = TypeAdapter(plain).json_schema()
    except Exception as error:
        raise ValueError(f"the parameters of {function.__name__} have no JSON schema: {error}") from None
    for parameter in signature.get("properties", {}).values():
        parameter.pop("title", None)
    name, description = options.get("name") or function.__name__, inspect.getdoc(function) or ""
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": signature},
    }


async def _call_in_process(
    function: Any, state: ModuleState, arguments: dict[str, Any], required_process_id: int | None
) -> list[Any]:
    """Return the result, and the id of this process if the episode's later calls may need its variables."""
    if required_process_id not in (None, os.getpid()):
        raise ConnectionError("The process that held the variables of the episode's tools was replaced.")
    result = await _call(function, arguments)
    return [result, os.getpid() if state.has_changed() else None]


async def _call(function: Any, arguments: dict[str, Any]) -> list[Any]:
    """The fields of a `ToolResponse`, and then the reward if it gave one in verl's way."""
    work = partial(function, **arguments)
    result = await (work() if inspect.iscoroutinefunction(function) else _on_own_thread(work))
    if inspect.isawaitable(result):  # From behind a plain decorator.
        result = await result
    is_verls = isinstance(result, tuple) and hasattr(function, "tool_options")
    result, *others = result if is_verls else (result,)
    if isinstance(result, dict | list):
        result = json.dumps(result, ensure_ascii=False, default=str)
    elif hasattr(result, "getbands"):  # A PIL image.
        result = ToolResponse(image=[result])
    text = getattr(result, "text", result)
    media = {
        kind: list(map(partial(_inline, kind), getattr(result, kind, None) or ()))
        for kind in ("image", "audio")
    }
    return [{"text": None if text is None else str(text)} | media, *others[:1]]


def _inline(kind: Any, value: Any) -> dict[str, str]:
    from rollout.media.files import open_media  # It brings torch with it, so only on demand.

    return {"data": base64.b64encode(open_media(kind, value).data).decode()}


async def _on_own_thread(function: Callable[[], Any]) -> Any:
    """Not a pool's: a slow call would take up a place in it, and hold up others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except (SystemExit, StopIteration) as error:  # asyncio takes neither.
            future.set_exception(RuntimeError(repr(error)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
