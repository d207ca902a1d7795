"""Reads request bodies within a size limit.

aiohttp's own decompression is off: after an error response it would decompress the rest of the body.
"""

import re
import zlib
from collections.abc import AsyncIterator

from aiohttp import web

_CHUNK_BYTES = 1 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32  # zlib detects the header.
_MEDIA_VALUE_START = re.compile(rb'"(?:url|data)"\s{0,8}:\s{0,8}"')
# Inside a JSON string. Some encoders write base64's + and = as Unicode escapes.
_ASCII_RUN = re.compile(rb"(?:[ !#-\[\]-~]++|\\[/nr]|\\u00[2-7][0-9a-fA-F])*+")


async def read_body(request: web.Request) -> bytes:
    """Return the decompressed body, which may have `client_max_size` bytes."""
    if "Content-Encoding" not in request.headers:
        return await request.read()
    body = bytearray()
    async for chunk in iterate_body(request):
        body += chunk
        if len(body) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(request.client_max_size)
    return bytes(body)


def exceeds_text_limit(body: bytes, max_bytes: int) -> bool:
    """Return whether a JSON body has more than `max_bytes` outside the strings that can hold media.

    This precedes parsing, after which small values and non-ASCII text take several times their size.
    """
    offset = 0
    remaining_bytes = max_bytes
    while len(body) - offset > remaining_bytes:
        start = _MEDIA_VALUE_START.search(body, offset, offset + remaining_bytes)
        value = start and _ASCII_RUN.match(body, start.end())
        if not value or not body.startswith(b'"', value.end()):
            return True
        remaining_bytes -= value.start() - offset
        offset = value.end()
    return False


async def iterate_body(request: web.Request) -> AsyncIterator[bytes]:
    """Yield the body in chunks. Decompression goes only as far as the caller reads."""
    encoding = request.headers.get("Content-Encoding", "identity").strip().lower()
    if encoding == "identity":
        async for chunk in request.content.iter_any():
            yield chunk
        return
    if encoding not in ("gzip", "deflate"):
        raise web.HTTPUnsupportedMediaType(
            text=f"Content-Encoding is {encoding[:80]!r}. Use gzip or deflate, or send the body uncompressed."
        )
    invalid_body = web.HTTPBadRequest(text=f"The body is not one complete {encoding} stream.")
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    empty_input_bytes = 0
    async for compressed in request.content.iter_any():
        empty_input_bytes += len(compressed)
        while True:
            try:
                chunk = decompressor.decompress(compressed, _CHUNK_BYTES)
            except zlib.error:
                raise invalid_body from None
            if not chunk:
                break
            empty_input_bytes = 0
            compressed = decompressor.unconsumed_tail
            yield chunk
        # The caller's limit counts output, so it would not end an input that produces none.
        if decompressor.unused_data or empty_input_bytes > _CHUNK_BYTES:
            raise invalid_body
    if not decompressor.eof:
        raise invalid_body
