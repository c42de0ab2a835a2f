"""Compressed chunks of steps, as `models.chunks` describes them. To read steps, use `queries.steps`."""

import threading
from collections.abc import Iterator, Sequence
from compression import zstd
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from coevolve.schema.errors import NotFound
from coevolve.schema.trajectories import Step
from coevolve.server.queries.sql import fetch

# The fastest level, but able to find a repeat a whole chunk away, as the prompt tokens of later turns are.
_COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.window_log: 20,
    zstd.CompressionParameter.hash_log: 16,
    # With a dictionary, level 1 would choose a shorter minimum, which takes 60% longer on token ids.
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.checksum_flag: 1,
}
STEPS = msgspec.json.Decoder(Step)


class Codec:
    def __init__(self, sample: bytes) -> None:
        self.sample_bytes = len(sample)
        # Zstandard shrinks its tables to fit the dictionary, so a short one would hide those repeats.
        padded = sample.rjust(2**16, b"\0")
        self._dictionary = zstd.ZstdDict(padded, is_raw=True) if sample else None
        self._lock = threading.Lock()

    @cached_property
    def _compressor(self) -> zstd.ZstdCompressor:
        """Digests the dictionary once, on first use. `as_digested_dict` would ignore every option but the level."""
        return zstd.ZstdCompressor(options=_COMPRESSION_OPTIONS, zstd_dict=self._dictionary)

    def compress(self, text: bytes) -> bytes:
        with self._lock:
            return self._compressor.compress(text, zstd.ZstdCompressor.FLUSH_FRAME)

    def expand(self, body: bytes) -> bytes:
        # Without `max_length`, the output buffer overshoots a large chunk, which can make this five times slower.
        max_length = (zstd.get_frame_info(body).decompressed_size or 0) + 1
        decompressor = zstd.ZstdDecompressor(self._dictionary)
        text = decompressor.decompress(body, max_length)
        if not decompressor.eof:
            raise zstd.ZstdError(f"The chunk's frame is incomplete after {len(body)} bytes.")
        return text


@lru_cache(32)
def codec(dictionary: int | None) -> Codec:
    if dictionary is None:
        return Codec(b"")
    for (body,) in fetch("SELECT body FROM server_dictionary WHERE id = %s", [dictionary]):
        return Codec(codec(None).expand(body))
    raise NotFound("These steps have just been deleted.")


class Chunk(msgspec.Struct):
    id: int
    trajectory_id: int
    start: int
    count: int
    first_seq: int
    listed_seqs: str
    size: int
    dictionary: int | None
    body: bytes = b""

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def seqs(self) -> Sequence[int]:
        """In the order of the steps' positions."""
        if self.listed_seqs:
            return msgspec.json.decode(self.listed_seqs, type=list[int])
        return range(self.first_seq, self.first_seq + self.count)

    def text(self) -> bytes:
        return codec(self.dictionary).expand(self.body)

    def lines(self) -> list[bytes]:
        return self.text().split(b"\n")

    def steps(self) -> list[Step]:
        return STEPS.decode_lines(self.text())


def find_chunks(where: str, parameters: Sequence[Any], *, bodies: bool = True, tables: str = "") -> list[Chunk]:
    """One statement, and so each step once, however chunks are being merged."""
    columns = "c.id, c.trajectory_id, c.start, c.count, c.first_seq, c.seqs, c.size, c.dictionary"
    statement = f"SELECT {columns}{', c.body' * bodies} FROM {tables} server_chunk c WHERE {where}"
    return [Chunk(*row) for row in fetch(statement, parameters)]


def batches(sizes: Sequence[tuple[int, int]], most_steps: int, most_bytes: int) -> Iterator[slice]:
    """Cut items of (steps, bytes) into stretches within both limits. An item beyond a limit stands alone."""
    first = steps = total = 0
    for index, (count, size) in enumerate(sizes):
        if index > first and (steps + count > most_steps or total + size > most_bytes):
            yield slice(first, index)
            first, steps, total = index, 0, 0
        steps, total = steps + count, total + size
    if sizes:
        yield slice(first, len(sizes))
