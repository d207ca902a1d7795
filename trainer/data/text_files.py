"""Decoding of text files, with errors that name the line."""

import re

from sharding.errors import UserError

NOT_UTF8 = "the text is not UTF-8 (it may be UTF-16 or a Windows code page). Save the file as UTF-8."


def decode_text(content: bytes, name: str) -> str:
    """The text of the file `name`, with LF line endings and without a byte-order mark."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line_number}: {NOT_UTF8}") from None
    if "\0" in text[:4]:  # ASCII text in UTF-16 or UTF-32 without a byte-order mark is valid UTF-8.
        raise UserError(f"{name}, line 1: {NOT_UTF8}")
    if re.match(r"\s*```", text):
        raise UserError(f"{name} starts with a Markdown code fence (```). Remove the fence's two lines.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
