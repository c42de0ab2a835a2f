"""Whole runs as files: our JSON Lines, which import again without loss, or ATIF."""

import base64
import binascii
import hashlib
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from coevolve.formats.atif import to_atif
from coevolve.formats.records import Record

RunFormat = Literal["jsonl", "atif"]
CHUNK_BYTES = 2**18


def as_lines(records: Iterable[Record], format: RunFormat) -> Iterator[bytes]:
    """ATIF lines carry their images as `data:` URLs."""
    chunk = bytearray()
    for record in records:
        chunk += msgspec.json.encode(record if format == "jsonl" else to_atif(record, str)) + b"\n"
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def atif_files(records: Iterable[Record]) -> Iterator[tuple[str, bytes]]:
    """A file for each trajectory, as Harbor's tools read them, and one for each distinct image."""
    written: set[str] = set()
    images: dict[str, bytes] = {}

    def place_image(url: str) -> str:
        kind, _, encoded = url.partition(";base64,")
        try:
            image = base64.b64decode(encoded)
        except binascii.Error, ValueError:
            return url
        name = f"images/{hashlib.sha256(image).hexdigest()[:32]}.{kind.rpartition('/')[2]}"
        if name not in written:
            written.add(name)
            images[name] = image
        return name

    for number, record in enumerate(records, 1):
        document = msgspec.json.format(msgspec.json.encode(to_atif(record, place_image)))
        yield f"{number:06}-{re.sub(r'[^A-Za-z0-9_-]+', '-', record.id[:80])}.json", document
        yield from images.items()
        images.clear()


def as_zip(files: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    sink = _Sink()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files:
            archive.writestr(name, content)
            if len(sink.waiting) >= CHUNK_BYTES:
                yield bytes(sink.waiting)
                sink.waiting.clear()
    yield bytes(sink.waiting)


class _Sink(io.RawIOBase):
    """Cannot seek, so zipfile writes each member once, in order."""

    def __init__(self) -> None:
        self.waiting = bytearray()

    def write(self, data: Any) -> int:
        self.waiting += data
        return len(data)
