"""Keeps the credentials in URLs and options out of every message."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

# A password may hold "/" and "@". Digits after the colon are a port, but a bucket has none.
LOGIN = re.compile(
    r"(?:(?<=s3://)|(?<=s3a://)|(?<=://)(?![^/:]*:\d*/))"
    r"([^/:\s]*):((?:(?!://)[^@\s])*(?:@[^/@\s]*)*)@"
)
_TOKEN_AS_USER = re.compile(r"(https?://)([^/@\s]+)@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?([^\s'\"]+)")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|credential|connection_string", re.I)
_SHORTEST_SECRET = 4  # Hiding anything shorter would garble the message.


def redact_url(location: object) -> str:
    """A location, or any text with URLs in it, without their logins and query strings."""
    text = str(os.fspath(location) if isinstance(location, os.PathLike) else location)
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1", _TOKEN_AS_USER.sub(r"\1", LOGIN.sub("", text)))


def scrubbed(text: str, url: str, options: Mapping[str, object]) -> str:
    """Another library's message, without any secret that it was given."""
    in_url = [m[2] for form in (LOGIN, _TOKEN_AS_USER, _QUERY) for m in form.finditer(url)]
    secrets = {*in_url, *map(unquote, in_url), *_secret_values(options)}
    text = redact_url(text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _secret_values(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(str(name)):
            yield value
