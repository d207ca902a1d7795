"""Where a request's media may come from. Inline data always may."""

from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, build_opener

from rollout.media.files import MOST_BYTES, BadMedia
from sharding.errors import brief

_FETCH_SECONDS = 30


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """It could lead anywhere."""


@dataclass(frozen=True)
class Places:
    folder: str | None = None
    domains: Sequence[str] = ()

    def fetch(self, url: str) -> Any:
        """What `open_media` takes."""
        if url.startswith("data:"):
            return url
        try:
            parts = urlsplit(url)
            if parts.scheme == "file" and self.folder:
                path = Path(unquote(parts.path)).resolve()
                if path.is_relative_to(Path(self.folder).expanduser().resolve()):
                    return path
            # With a user's name in it, the host that is checked need not be the one that is asked.
            elif (
                parts.scheme in ("http", "https")
                and parts.hostname in self.domains
                and "@" not in parts.netloc
            ):
                with build_opener(_NoRedirects).open(url, timeout=_FETCH_SECONDS) as reply:
                    return reply.read(MOST_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadMedia(f"{url[:200]} cannot be fetched: {brief(error)}.") from None
        raise BadMedia(
            f"{url[:200]} is not in a place that is allowed. Send it as a data URL, or start the server "
            "with --allowed-local-media-path or --allowed-media-domains."
        )
