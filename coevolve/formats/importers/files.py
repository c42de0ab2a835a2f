"""One file of an import: unpacking and parsing it, within limits."""

import gzip
import io
import os
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from coevolve.formats.text import UTF_16_MARKS
from coevolve.schema.errors import Invalid
from coevolve.schema.loose_json import parse_loosely

MAX_FILE_BYTES = 8 * 2**30
MAX_DOCUMENT_BYTES = 256 * 2**20
"""Also for one line, and for one member of an archive: each is parsed whole."""
MAX_RATIO = 250
RATIO_FREE_BYTES = 64 * 2**20
_MESSAGE = {"role", "content"}
_NOT_UTF_8 = "It is not UTF-8 text. Save it as UTF-8, which Excel calls CSV UTF-8."
_BOM = b"\xef\xbb\xbf"


class Unrecognised(Invalid):
    """Not results at all. In a folder, such a file is skipped."""


class Choices(msgspec.Struct, kw_only=True):
    """What a user may settle where a file leaves it open."""

    id_column: str = ""
    """The column that holds the task id; `#` numbers the rows."""
    score_column: list[str] = []
    """The column, scorer or reward key that holds the score. Several columns of a table are several versions."""
    version_column: str = ""
    """The column that tells versions apart; `none` keeps all rows in one run."""
    score_range: list[float] = []
    """The lowest and the highest possible score, which become 0 and 1."""
    repeat: bool = False
    """Count content that the run already holds as further attempts."""


@dataclass
class Reading:
    """What the files of one import share."""

    choices: Choices = field(default_factory=Choices)
    notes: Counter[str] = field(default_factory=Counter)
    """What the user should know, and how often it happened."""
    files: dict[str, File] = field(default_factory=dict)
    """All that may be read, by path."""
    total_bytes: int = 0
    read_bytes: int = 0


@dataclass(eq=False, slots=True)
class File:
    path: Path
    name: str
    """For messages."""
    reading: Reading
    folder: str = ""
    """The folder or archive that was given, unless the file itself was."""
    taken: bool = False
    claimed: bool = False
    """It lies in a job's folder, so it is read only if one of the job's trials names it."""
    _position: int = 0

    def note(self, text: str) -> None:
        self.reading.notes[text] += 1

    def find(self, reference: str) -> File | None:
        """The file that a reference names, among those that were given. The disk is never asked."""
        # An absolute path is one of the machine that wrote the file.
        for name in (reference, reference.rpartition("/")[2]):
            path = os.path.normpath(self.path.parent / name)
            if found := self.reading.files.get(path) or self.reading.files.get(f"{path}.gz"):
                return found
        return None

    def follow(self, reference: str) -> File | None:
        """Take a file as part of this one. Each is taken once, so references cannot loop or multiply."""
        if (found := self.find(reference)) is None or found.taken:
            return None
        found.taken = True
        return found

    def advance(self, position: int) -> None:
        """Count progress. Bytes that are read again count once."""
        self.reading.read_bytes += max(0, position - self._position)
        self._position = max(position, self._position)

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader[Any]]:
        """Unpacked, as UTF-8, and past any byte order mark."""
        try:
            with self.path.open("rb") as packed:
                stream: io.BufferedReader[Any] = io.BufferedReader(_Unpacked(self, packed), 2**18)
                if stream.peek(3).startswith(_BOM):
                    stream.read(3)
                elif stream.peek(2).startswith(UTF_16_MARKS):
                    stream = io.BufferedReader(_Recoded(stream), 2**18)
                yield stream
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Invalid(f"The gzip data is cut short or damaged ({error}).") from error
        except OSError as error:
            raise Invalid(f"It cannot be read: {error.strerror or error}.") from error
        except UnicodeDecodeError as error:
            raise Invalid(_NOT_UTF_8) from error

    def start(self) -> bytes:
        with self.open() as stream:
            return stream.read(2**16)

    def lines(self) -> Iterator[str]:
        with self.open() as stream, io.TextIOWrapper(stream, "utf-8", newline="") as text:
            while line := text.readline(MAX_DOCUMENT_BYTES + 1):
                check_size(len(line), "A line")
                yield line

    def read(self) -> bytes:
        with self.open() as stream:
            data = stream.read(MAX_DOCUMENT_BYTES + 1)
        check_size(len(data), "A file that is not JSON Lines or CSV")
        return data

    def document(self) -> Any:
        return self.parse(self.read())

    def values(self) -> Iterator[tuple[str, Any]]:
        """The lines of JSON Lines, the items of a JSON array, or the one JSON document, each with its place.

        A bare list of messages is one chat, and not a list of results.
        """
        for place, value in self._values():
            if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() >= _MESSAGE:
                yield place, {"messages": value}
            elif isinstance(value, list):
                yield from ((place or f"Item {number}", item) for number, item in enumerate(value, 1))
            else:
                yield place, value

    def _values(self) -> Iterator[tuple[str, Any]]:
        lines = self._filled_lines()
        first, second = next(lines, None), next(lines, None)
        if not (first and second and first[1].rstrip()[-1:] in b"}]" and second[1].lstrip()[:1] in b"{["):
            del first, second
            lines.close()
            yield "", self.document()
            return
        for start in ((first, second), lines):
            for number, line in start:
                with at(f"Line {number}"):
                    value = self.parse(line)
                yield f"Line {number}", value

    def _filled_lines(self) -> Generator[tuple[int, bytes]]:
        with self.open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_DOCUMENT_BYTES + 1), b""), 1):
                check_size(len(line), "A JSON document, or one line of JSON Lines,")
                if not line.isspace():
                    yield number, line.removeprefix(_BOM)

    def parse(self, data: bytes) -> Any:
        try:
            try:
                return msgspec.json.decode(data)
            except msgspec.DecodeError:
                return self._parse_pythons(data.decode())
        except UnicodeDecodeError as error:
            raise Invalid(_NOT_UTF_8) from error
        except ValueError as error:
            raise Invalid(f"It is not valid JSON, or is cut short: {error}.") from error
        except RecursionError as error:
            raise Invalid("It is nested too deeply.") from error

    def _parse_pythons(self, text: str) -> Any:
        value, replaced = parse_loosely(text, lambda _: "\ufffd")
        if replaced:
            self.reading.notes["Broken characters were replaced with \ufffd"] += replaced
        return value


class at:
    """Says where a refusal happened. A class, since it is entered for every line."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, msgspec.ValidationError | RecursionError):
            cause = "It is nested too deeply." if isinstance(error, RecursionError) else f"{error}."
            raise Invalid(f"{self._place}: {cause}" if self._place else cause) from error
        if isinstance(error, Invalid) and self._place:
            raise type(error)(f"{self._place}: {error}") from error


class _Unpacked(io.RawIOBase):
    def __init__(self, file: File, packed: io.BufferedReader) -> None:
        self._file, self._packed, self._count = file, packed, 0
        self._source: Any = gzip.GzipFile(fileobj=packed) if packed.peek(2).startswith(b"\x1f\x8b") else packed

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._source.readinto(memoryview(buffer)[: 2**20])
        self._count += count
        check_unpacked(self._count, self._packed.tell())
        self._file.advance(self._packed.tell())
        return count


class _Recoded(io.RawIOBase):
    def __init__(self, utf_16: io.BufferedReader[Any]) -> None:
        self._text, self._ready = io.TextIOWrapper(utf_16, "utf-16", newline=""), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._ready or self._text.read(2**16).encode()
        data, self._ready = data[: len(buffer)], data[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


def check_size(size: int, what: str) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise Invalid(f"{what} holds at most {MAX_DOCUMENT_BYTES // 2**20} MiB.")


def check_unpacked(unpacked: int, packed: int) -> None:
    if unpacked > MAX_FILE_BYTES:
        raise Invalid(f"A file holds at most {MAX_FILE_BYTES // 2**30} GiB, unpacked.")
    if unpacked > max(RATIO_FREE_BYTES, MAX_RATIO * packed):
        raise Invalid(f"It unpacks to more than {MAX_RATIO} times its size, which is the limit.")
