"""The ASGI application and its server. Import it after `django.setup()`."""

import gc
import socket
from typing import Any

import uvicorn
from django.core.asgi import get_asgi_application
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from coevolve.server import signals
from coevolve.server.admission import admitted
from coevolve.server.api.direct import Receive, Send, respond, with_direct_endpoints
from coevolve.server.limits import MAX_HEADER_BYTES
from coevolve.server.live.routing import application as sockets
from coevolve.server.monitoring import observed

_http = observed(admitted(with_direct_endpoints(get_asgi_application())))  # type: ignore[arg-type]


async def application(scope: dict[str, Any], receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await sockets(scope, receive, send)
    elif scope["path"] == "/healthz":
        await respond(send, 200, b'{"status":"ok"}')
    else:
        await _http(scope, receive, send)


class BoundedHeaders(HttpToolsProtocol):
    """uvicorn keeps a request's headers and trailers in memory however long they grow."""

    _header_bytes: int | None = None

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"A request's headers hold at most {MAX_HEADER_BYTES // 2**20} MiB.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_chunk_header(self) -> None:
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = None
        super().on_body(body)


class Server(uvicorn.Server):
    def __init__(self) -> None:
        config = uvicorn.Config(
            application,
            http=BoundedHeaders,
            lifespan="off",
            log_config=None,
            access_log=False,
            # Compressing each message for each viewer would slow a popular page.
            ws_per_message_deflate=False,
            ws_max_size=2**16,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)
        # A full collection would otherwise walk every imported module, and stall all requests meanwhile.
        gc.freeze()
        # A page's objects die with it. Collected less often, they never reach the generation that is slow to walk.
        gc.set_threshold(50_000)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        signals.closing.set()
        signals.work.send()
        await super().shutdown(sockets)
