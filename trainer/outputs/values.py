"""Make a user's values fit to be written down."""

import math
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, TypeGuard

import numpy as np

from sharding.sanitize import REDACTED, find_secrets, redact_value
from trainer.config.compose import DEFAULTS

_SECRET_NAME = re.compile(
    r"(key|token|auth|authorization|bearer|cookie|pass|pwd)s?(?![a-z])|secret|passw|passphrase|credential",
    re.I,
)
_PASSWORD_NAME = re.compile("secret|passw|passphrase|api_?key", re.I)
_NUMERIC_SECRET_NAME = re.compile("passw|api_?key", re.I)
# Words, a path, markup or a count, as under `answer_key`, `$PWD`, `stop_token` or `$MAX_TOKENS`, would also
# match text that is no secret. No common word has 16 letters.
_ORDINARY_VALUE = re.compile(r"[a-z]{1,15}(?:[_ ]+[a-z]{1,15})*|/.*|[<\[].*[>\]]|\d{1,9}")
_MIN_SECRET_LENGTH = 6
_MAX_INTEGER_BITS = 14_000  # Python refuses to convert an integer of over 4,300 digits to or from text.


def json_safe(value: Any) -> Any:
    """The nearest value that strict JSON in UTF-8 can hold. NaN and infinities become None."""
    if value is None:
        return None
    if isinstance(value, int):
        return value if value.bit_length() <= _MAX_INTEGER_BITS else None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {as_text(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [json_safe(item) for item in value]
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return json_safe(plain)
    return as_text(value)


def as_text(value: Any) -> str:
    """Text that UTF-8 can encode: stray bytes and lone surrogates are spelt out with a backslash."""
    raw = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return raw.decode(errors="backslashreplace")


def is_finite_number(value: Any) -> TypeGuard[float]:
    """Whether `value` is a bool or a number that converts to a finite float."""
    try:
        return isinstance(value, Real | np.bool_) and math.isfinite(value)
    except OverflowError:  # An integer of hundreds of digits, parsed from a response.
        return False


def redact(value: Any, key: str = "") -> Any:
    """The config, or its part at the dotted `key`, without the values that look like credentials."""
    if isinstance(value, Mapping):
        return {name: redact(item, f"{key}.{name}" if key else str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [redact(item, key) for item in value]
    if _has_secret_name(key, value):
        return REDACTED
    return redact_value(value) if isinstance(value, str) else value


def list_secrets(value: Any, key: str = "") -> Iterator[str]:
    """The strings that `redact` removes, if they are distinctive enough to search for in other text."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from list_secrets(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list):
        for item in value:
            yield from list_secrets(item, key)
    elif isinstance(value, str | int):
        candidates = [str(value)] if _has_secret_name(key, value) else find_secrets(str(value))
        for secret in candidates:
            is_ordinary = _ORDINARY_VALUE.fullmatch(secret) and not _PASSWORD_NAME.search(key)
            if len(secret) >= _MIN_SECRET_LENGTH and not is_ordinary:
                yield secret


def _has_secret_name(key: str, value: Any) -> bool:
    """Our own keys, such as data.prompt_key, hold no secrets. Neither does max_tokens=64."""
    pattern = _SECRET_NAME if isinstance(value, str) else _NUMERIC_SECRET_NAME
    return key not in DEFAULTS and value is not None and bool(pattern.search(key))
