"""Recognizes exceptions that a service caused, and that a retry can therefore resolve.

Workers load this module by path. Libraries' exceptions are matched by class name and attribute, so that it
imports only the standard library.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.error import URLError

# Rate limit, bad gateway, unavailable, gateway timeout, and Anthropic's "overloaded". A 400 or a 500 can
# be caused by the content of the response, so it is not retried.
_TRANSIENT_STATUS_CODES = (429, 502, 503, 504, 529)
_CONNECTION_ERRORS = {
    *("ConnectionError", "gaierror"),  # The standard library.
    *("ChunkedEncodingError",),  # requests, which also has a ConnectionError of its own.
    *("NetworkError", "ConnectTimeout", "PoolTimeout", "RemoteProtocolError"),  # httpx
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("APIConnectionError",),  # openai
}
# urllib3's `Retry(status_forcelist=...)` reports the status code only in its message.
_EXHAUSTED_RETRY_ERRORS = {"RetryError", "MaxRetryError"}
_EXHAUSTED_RETRY_MESSAGE = re.compile(r"too many (\d{3}) error responses")


def is_transient_error(error: BaseException) -> bool:
    """Whether `error` is, or was raised from, a lost connection or the HTTP status of an overloaded service.

    An exception group is transient if all of its members are.
    """
    for cause in _iterate_causes(error):
        # A broken pipe usually leads to a child that ran the response's code, not to a server.
        if isinstance(cause, BrokenPipeError):
            return False
        if isinstance(cause, BaseExceptionGroup):
            return all(map(is_transient_error, cause.exceptions))
        if _get_class_names(cause) & _CONNECTION_ERRORS or _get_status_code(cause) in _TRANSIENT_STATUS_CODES:
            return True
    return False


def get_retry_delay(error: BaseException) -> float:
    """Return the seconds that the `Retry-After` header of the failed request specifies, or 0."""
    for cause in _iterate_causes(error):
        if isinstance(cause, BaseExceptionGroup):
            return max(map(get_retry_delay, cause.exceptions))
        for owner in (cause, _get_attribute(cause, "response")):
            with suppress(Exception):
                header = _get_attribute(owner, "headers")["Retry-After"]
                if re.fullmatch(r"\d{1,9}(\.\d+)?", header):
                    return float(header)
                return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def _iterate_causes(error: BaseException) -> Iterator[BaseException]:
    visited: set[int] = set()
    cause: object = error
    while isinstance(cause, BaseException) and id(cause) not in visited:
        visited.add(id(cause))
        yield cause
        cause = cause.reason if isinstance(cause, URLError) else cause.__cause__


def _get_class_names(error: BaseException) -> set[str]:
    return {cls.__name__ for cls in type(error).__mro__}


def _get_status_code(error: BaseException) -> int | None:
    if _get_class_names(error) & _EXHAUSTED_RETRY_ERRORS:
        match = _EXHAUSTED_RETRY_MESSAGE.search(str(error))
        return int(match[1]) if match else None
    # openai has `status_code`, aiohttp and urllib have `status`, and requests and httpx have a `response`.
    for owner in (error, _get_attribute(error, "response")):
        for name in ("status_code", "status"):
            if isinstance(status_code := _get_attribute(owner, name), int):
                return status_code
    return None


def _get_attribute(owner: object, name: str) -> Any:
    """Return None if the attribute is missing, or is a property that raises."""
    try:
        return getattr(owner, name)
    except Exception:
        return None
