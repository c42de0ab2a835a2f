"""What a request must pass before any route sees it: rates, and the size of its body."""

import asyncio
import time
import zlib
from collections.abc import Mapping
from compression import zstd
from typing import Any

import msgspec
from django.conf import settings
from django.db import DatabaseError
from django.http.cookie import parse_cookie

from coevolve.schema.errors import CoevolveError, Invalid
from coevolve.server.api.direct import Application, Receive, Send
from coevolve.server.api.endpoints import STATUSES, UNAVAILABLE, Unauthenticated
from coevolve.server.limits import MAX_BODY_BYTES, SMALL_BODY_BYTES, Rate, TooFast, TooLarge
from coevolve.server.live.hub import Lane
from coevolve.server.queries.accounts import session_user
from coevolve.server.queries.actors import actor_for

Scope = dict[str, Any]
Headers = dict[bytes, bytes]
TRUST_SECONDS = 10
# Each frame needs a new decompressor, so a body of millions of empty frames would take a minute of CPU time.
MAX_ZSTD_FRAMES = 100_000

_requests = Rate("requests", settings.REQUESTS_PER_SECOND, burst=2 * settings.REQUESTS_PER_SECOND)
_bad_tokens = Rate("unknown tokens from this address", per_second=100, burst=1_000)
_lookups = Lane("admission")
_valid_at: dict[int, float] = {}
"""When each token was last found valid. That only lets its body be read: the route authenticates it afresh."""


def admitted(inner: Application) -> Application:
    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            receive = await _admit(scope, receive)
        except CoevolveError as error:
            extra = [(b"retry-after", b"%d" % error.seconds)] if isinstance(error, TooFast) else []
            await _refuse(send, STATUSES[type(error)], str(error), extra)
        except DatabaseError:
            await _refuse(send, 503, UNAVAILABLE, [])
        else:
            await inner(scope, receive, send)

    return application


async def _refuse(send: Send, status: int, message: str, headers: list[tuple[bytes, bytes]]) -> None:
    body = msgspec.json.encode({"error": message})
    headers += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _admit(scope: Scope, receive: Receive) -> Receive:
    headers: Headers = dict(scope["headers"])
    length = int(headers.get(b"content-length", 0))
    if length > MAX_BODY_BYTES:
        raise TooLarge
    address, authorization = (scope["client"] or [""])[0], headers.get(b"authorization", b"")
    has_token = authorization[:7].lower() == b"bearer " and await _is_valid(authorization, address)
    sender = hash(authorization) if has_token else address
    _requests.check(sender)
    _requests.spend(sender)

    encoding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
    size_unknown = encoding != "identity" or b"transfer-encoding" in headers
    if (size_unknown or length > SMALL_BODY_BYTES) and not (has_token or await _is_signed_in(headers)):
        raise Unauthenticated
    if not size_unknown:
        return receive
    body = await _read(receive)
    if encoding != "identity":
        body = await asyncio.to_thread(_decompress, body, encoding)
    replaced = (b"content-encoding", b"transfer-encoding", b"content-length")
    kept = [(name, value) for name, value in scope["headers"] if name not in replaced]
    scope["headers"] = [*kept, (b"content-length", b"%d" % len(body))]
    return _replay(body, receive)


async def _is_valid(authorization: bytes, address: str) -> bool:
    key, now = hash(authorization), time.monotonic()
    if key not in _valid_at:
        # A token that has worked is exempt, so that a neighbour's bad one cannot shut it out.
        _bad_tokens.check(address)
    elif now < _valid_at[key] + TRUST_SECONDS:
        return True
    actor = await _lookups.run(actor_for, authorization.decode("latin-1"))
    _valid_at.pop(key, None)
    if actor is None:
        _bad_tokens.spend(address)
        return False
    _valid_at[key] = now
    if len(_valid_at) > Rate.MAX_KEYS:
        del _valid_at[next(iter(_valid_at))]
    return True


async def _is_signed_in(headers: Headers) -> bool:
    key = parse_cookie(headers.get(b"cookie", b"").decode("latin-1")).get(settings.SESSION_COOKIE_NAME)
    return key is not None and await _lookups.run(session_user, key) is not None


async def _read(receive: Receive) -> bytes:
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Invalid("The request ended before its body did.")
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
            return bytes(body)
    raise TooLarge


def _decompress(body: bytes, encoding: str) -> bytes:
    try:
        if encoding in ("gzip", "deflate"):
            stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
            plain = stream.decompress(body, MAX_BODY_BYTES + 1)
            if len(plain) <= MAX_BODY_BYTES and (stream.unused_data or not stream.eof):
                raise Invalid(f"The request body is not exactly one {encoding} stream.")
        elif encoding == "zstd":
            plain = _decompress_zstd(body)
        else:
            raise Invalid(f"The Content-Encoding must be gzip, deflate or zstd, not {encoding!r}.")
    except (zlib.error, zstd.ZstdError) as error:
        raise Invalid(f"The request body is not valid {encoding}: {error}") from error
    if len(plain) > MAX_BODY_BYTES:
        raise TooLarge
    return plain


def _decompress_zstd(body: bytes) -> bytes:
    """Return at most MAX_BODY_BYTES + 1 bytes from all frames of `body`. A truncated frame raises ZstdError."""
    parts: list[bytes] = []
    remaining_input, remaining_bytes = memoryview(body), MAX_BODY_BYTES + 1
    while remaining_input and remaining_bytes:
        if len(parts) == MAX_ZSTD_FRAMES:
            raise Invalid(f"The request body has more than {MAX_ZSTD_FRAMES:,} zstd frames.")
        frame_size = zstd.get_frame_size(remaining_input)
        parts.append(zstd.ZstdDecompressor().decompress(remaining_input[:frame_size], remaining_bytes))
        remaining_input, remaining_bytes = remaining_input[frame_size:], remaining_bytes - len(parts[-1])
    return b"".join(parts)


def _replay(body: bytes, receive: Receive) -> Receive:
    waiting = [{"type": "http.request", "body": body}]

    async def replayed() -> Mapping[str, Any]:
        return waiting.pop() if waiting else await receive()

    return replayed
