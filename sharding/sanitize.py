"""Keeps secrets and terminal control characters out of the text that a process prints or saves."""

import re
from collections.abc import Iterable

REDACTED = "<redacted>"

_SECRET_PATTERN = re.compile(
    r"""
    (?<=://)[^/\s]{1,512}(?=@)                                   # The user and password of a URL.
    | (?<=://)[\w.-]{1,128}:(?!\d+/)[^\s@]{1,512}(?=@)           # The same, with a slash in the password.
    | (?i: (?<=key=) | (?<=token=) | (?<=secret=) | (?<=password=) | (?<=signature=)
           | (?<=[?&]sig=) | (?<=[?&]pwd=) | (?<=[?&]auth=) )
      [^&\s'"]+                                                  # A query parameter.
    | (?: (?<=Bearer\ ) | (?i: (?<=authorization:\ bearer\ ) | (?<=authorization:\ basic\ ) ) )
      [\w.~+/=-]{8,}                                             # The credentials of an HTTP header.
    | \b(?:sk-|hf_|ghp_|github_pat_|xox[bp]-|AIza)[\w-]{16,}     # The prefixes of common API keys.
    """,
    re.VERBOSE,
)
# In free text, `key=` is a secret only inside a URL: a traceback also has lines such as `sorted(key=len)`.
_URL_OR_KEY_PATTERN = re.compile(
    r"(?:://|\?)\S+|(?:Bearer|(?i:authorization: \w+)) \S+|\b(?:sk-|hf_|ghp_|github_pat_|xox[bp]-|AIza)[\w-]+"
)
# C0 and C1 controls except tab and line feed, line separators, and bidirectional overrides.
_CONTROL_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_known_secrets: set[str] = set()


def add_secrets(secrets: Iterable[str]) -> None:
    """Redact these exact strings from now on, wherever they appear."""
    _known_secrets.update(secrets)


def find_secrets(value: str) -> list[str]:
    """The parts of a config `value` that have the form of a credential."""
    return _SECRET_PATTERN.findall(value)


def redact_value(value: str) -> str:
    """A config `value` without the parts that have the form of a credential."""
    return _SECRET_PATTERN.sub(REDACTED, value)


def redact_text(text: str) -> str:
    """Free `text`, such as a traceback, without known secrets, API keys or the credentials of URLs."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _URL_OR_KEY_PATTERN.sub(lambda match: redact_value(match[0]), text)


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret, except tab and line feed, by its escape."""
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def sanitize_text(text: str) -> str:
    """`text` as it may be written to a terminal."""
    return escape_control_characters(redact_text(text))
