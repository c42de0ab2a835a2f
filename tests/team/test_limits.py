import gzip
import json
import socket
import zlib
from compression import zstd

import pytest

from coevolve.server.limits import MAX_BODY_BYTES, Rate, TooFast

COMPRESSORS = {"gzip": lambda data: gzip.compress(data, 1), "deflate": zlib.compress, "zstd": zstd.compress}


def batch(run, **step):
    steps = [{"seq": 0, "role": "user", **step}]
    return json.dumps({"run": run, "trajectories": [{"id": "t", "steps": steps}]}).encode()


def status_before_any_body(server, path, *headers):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall("\r\n".join([f"POST {path} HTTP/1.1", "Host: 127.0.0.1", *headers, "", ""]).encode())
        return int(connection.makefile().readline().split()[1])


@pytest.mark.parametrize("path", ["/api/v1/trajectories", "/api/v1/proposals/1/decisions", "/team/invite"])
def test_a_large_body_is_refused_before_it_is_sent(server, path):
    token = f"Authorization: Bearer {server.api.token}"
    assert status_before_any_body(server, path, token, f"Content-Length: {MAX_BODY_BYTES + 1}") == 413
    for size in ("Content-Length: 100000", "Transfer-Encoding: chunked"):
        assert status_before_any_body(server, path, size) == 401
        assert status_before_any_body(server, path, size, "Authorization: Bearer coe_made-up") == 401


def test_headers_that_never_end_are_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET /login HTTP/1.1\r\nCookie: ")
        with pytest.raises(ConnectionError):
            for _ in range(200):
                connection.sendall(b"a" * 2**20)


def test_a_body_of_unannounced_size_is_counted(server):
    assert server.api.post("trajectories", content=iter([batch("in-chunks")])).status_code == 200
    assert server.api.post("trajectories", content=iter([b" " * 2**20] * 65)).status_code == 413


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read_up_to_the_limit(server, encoding):
    def post(body):
        return server.api.post("trajectories", content=body, headers={"Content-Encoding": encoding})

    packed = COMPRESSORS[encoding](batch(f"as-{encoding}", content="é" * 100))
    assert post(packed[:-12]).status_code == post(b"plain").status_code == 400
    assert post(packed).status_code == 200
    assert server.get(f"runs/as-{encoding}/trajectories/t")["steps"][0]["content"] == "é" * 100
    if encoding != "deflate":
        assert post(COMPRESSORS[encoding](bytes(MAX_BODY_BYTES + 1))).status_code == 413


def test_zstd_body_is_read_across_frames(server):
    def post_body(body):
        return server.api.post("trajectories", content=body, headers={"Content-Encoding": "zstd"})

    body = batch("two-frames")
    frames = zstd.compress(body[:20]) + zstd.compress(body[20:])
    assert post_body(frames + b"trailing bytes").status_code == 400
    assert "more than 100,000 zstd frames" in post_body(frames + zstd.compress(b"") * 100_000).json()["error"]
    assert post_body(frames).status_code == 200
    assert post_body(zstd.compress(bytes(MAX_BODY_BYTES // 2 + 1)) * 2).status_code == 413


@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_nesting_is_refused(server, depth):
    body = batch("deep", meta={"a": None}).replace(b"null", b"[" * depth + b"0" + b"]" * depth)
    response = server.api.post("trajectories", content=body)
    assert response.status_code == 400 and "nested" in response.text


def test_the_largest_cursor_reads_as_the_end(server):
    server.api.post("trajectories", content=batch("far-cursor")).raise_for_status()
    assert server.get("runs/far-cursor/trajectories/t", cursor=2**63 - 1)["steps"] == []


def test_a_rate_allows_its_burst_and_then_its_pace_for_each_key():
    now = [100.0]
    rate = Rate("tries", per_second=0.5, burst=3, clock=lambda: now[0])

    def taken(key):
        for count in range(10):
            try:
                rate.check(key)
            except TooFast as error:
                return count, error.seconds
            rate.spend(key)
        return None

    assert taken("a") == taken("b") == (3, 2)
    now[0] += 5
    assert taken("a") == (2, 1)
    now[0] += 1_000
    assert taken("a") == (3, 2)
