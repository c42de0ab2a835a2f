"""HTTP to the server. Every route that the SDK calls is idempotent, so any call may be sent again."""

__lazy_modules__ = ["httpx"]

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import httpx
import msgspec

from coevolve.schema.errors import CoevolveError, Invalid

T = TypeVar("T")
RETRIED_STATUSES = {429, 502, 503, 504}
TIMEOUT_SECONDS = 60


class Refused(CoevolveError):
    """The server answered with an error that sending again would not mend."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def server_urls() -> list[str]:
    """Those that a job was started with."""
    return [os.environ["COEVOLVE_URL"], *os.environ.get("COEVOLVE_OTHER_URLS", "").split()]


class Connection:
    """Threads may share one. Given several servers of a deployment, it turns to the next when one fails."""

    def __init__(self, urls: str | Sequence[str], token: str, *, patience_seconds: float) -> None:
        self._servers = [_client(url, token) for url in ([urls] if isinstance(urls, str) else urls)]
        self._turn = 0
        self._patience_seconds = patience_seconds

    def get(self, path: str, reply: type[T]) -> T:
        return _decode(self._send("GET", path), reply)

    def post(self, path: str, body: object, reply: type[T]) -> T:
        return _decode(self._send("POST", path, msgspec.json.encode(body)), reply)

    def download(self, path: str, target: Path) -> None:
        self._send("GET", path, target=target)

    def close(self) -> None:
        for server in self._servers:
            server.close()

    def _send(self, method: str, path: str, body: bytes | None = None, target: Path | None = None) -> bytes:
        deadline = time.monotonic() + self._patience_seconds
        delay = 0.05
        while True:
            server = self._servers[(turn := self._turn) % len(self._servers)]
            try:
                status, content = _send_once(server, method, path, body, target)
            except httpx.RequestError as error:
                problem = f"Cannot reach the Coevolve server at {str(server.base_url).rstrip('/')}: {error}"
            else:
                if status == 200:
                    return content
                problem = f"The server answered {status} to {method} {path}: {content[:500].decode(errors='replace')}"
                if status not in RETRIED_STATUSES:
                    raise Refused(problem, status)
            if time.monotonic() + delay > deadline:
                raise CoevolveError(problem)
            self._turn = turn + 1
            time.sleep(delay)
            delay = min(delay * 2, 2)


def _send_once(
    server: httpx.Client, method: str, path: str, body: bytes | None, target: Path | None
) -> tuple[int, bytes]:
    with server.stream(method, f"api/v1/{path}", content=body) as response:
        if not (target and response.is_success):
            return response.status_code, response.read()
        with target.open("wb") as file:
            file.writelines(response.iter_bytes())
        return response.status_code, b""


def _client(url: str, token: str) -> httpx.Client:
    with contextlib.suppress(httpx.InvalidURL):
        address = httpx.URL(url.strip())
        if address.scheme in ("http", "https") and address.host and (address.port is None or 0 < address.port < 2**16):
            headers = {"Authorization": f"Bearer {token.strip()}", "Content-Type": "application/json"}
            # Plain HTTP needs no certificate store, which is slow to load, and must not show the token to a proxy.
            secure = address.scheme == "https"
            return httpx.Client(
                base_url=address.copy_with(userinfo=b""),
                headers=headers,
                timeout=TIMEOUT_SECONDS,
                verify=secure,
                trust_env=secure,
            )
    raise Invalid(f"{url!r} is not a server's address, such as http://127.0.0.1:8000.")


def _decode(content: bytes, reply: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=reply)
    except msgspec.DecodeError as error:
        raise CoevolveError(f"The answer is not a Coevolve server's: {error}") from error
