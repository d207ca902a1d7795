"""The errors that end a run on purpose, and help with wording them."""

import difflib
import sys
import traceback
from collections.abc import Callable, Iterable
from types import TracebackType

from sharding.sanitize import sanitize_text

# Set for the ranks of our own launcher, which speaks for them about signals and lost ranks.
LAUNCHED = "HOTBUNK_LAUNCHED"


class UserError(ValueError):
    """Names a cause and a remedy. The command line prints it without a traceback."""


class Interrupted(Exception):
    """Its argument is the signal's number."""


def exit_status(action: Callable[[], int], *plain: type[Exception]) -> int:
    """Run a command. A UserError, or one of the `plain` kinds, is printed without a traceback."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_traceback
    printed: tuple[type[Exception], ...] = (UserError, *plain)
    try:
        return action()
    except printed as error:
        print(sanitize_text(f"Error: {error}"), file=sys.stderr)
        return 1
    except Interrupted as stop:
        return 128 + stop.args[0]
    except KeyboardInterrupt:
        return 130


def _print_traceback(_: type[BaseException], error: BaseException, __: TracebackType | None) -> None:
    """An uncaught error from a plugin may quote a secret, or text that a model wrote."""
    print(sanitize_text("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def brief(error: BaseException) -> str:
    """The first line of a library's error, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def nearest(name: str, choices: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(name, list(choices), n=1, cutoff=0.5)
    return matches[0] if matches else None
