"""Finds the path in a URL, and keeps the credentials in URLs and options out of every message."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

# A password may hold "/" and "@". Digits after the colon are a port, but a bucket has none.
LOGIN = re.compile(
    r"(?:(?<=s3://)|(?<=s3a://)|(?<=://)(?![^/:]*:\d*/))(?!arn:aws)"
    r"([^/:\s]*):((?:(?!://)[^@\s])*(?:@[^/@\s]*)*)@"
)
_TOKEN_AS_USER = re.compile(r"(https?://)([^/@\s]+)@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?([^\s'\"]+)")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|credential|connection_string", re.I)
_SHORTEST_SECRET = 4  # Hiding anything shorter would garble the message.
# The caches at the start of a chain have no path of their own. Few schemes have a query.
# The "::" of an ARN without a region begins no link.
_AROUND_PATH = re.compile(
    r"(?P<caches>(?:(?:simplecache|filecache|blockcache|cached)(?:://)?::)*)"
    r"(?P<scheme>(?P<has_query>https?|hdfs)|[^:/]+)(?:://|(?=::))"
    r"(?P<path>(?:(?:[^/]*@)?arn:aws[^/]*)?.*?)(?P<rest>(?:::.*|(?(has_query)\?.*|))?)",
    re.DOTALL,
)


def url_below(address: str, name: str) -> str:
    """The address of `name` in the folder at `address`, which is a path or any URL."""
    start, path, end = _split(address)
    return f"{start}{path.rstrip('/')}{'/' if path else ''}{name}{end}" if name else address


def url_above(address: str) -> tuple[str, str]:
    """The address of the folder that holds a path or URL, and its name there; "" if none does."""
    start, path, end = _split(address)
    folder, slash, name = path.rstrip("/").rpartition("/")
    if start and not slash and not end.startswith("::"):  # A host or a bucket.
        return address, ""
    return f"{start}{folder or slash}{end}", name


def _split(address: str) -> tuple[str, str, str]:
    """What comes before the path; the path, with any host; a query, or the rest of a chain."""
    if "://" in address and (url := _AROUND_PATH.fullmatch(address)):
        return f"{url['caches']}{url['scheme']}://", url["path"], url["rest"]
    return "", address, ""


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
