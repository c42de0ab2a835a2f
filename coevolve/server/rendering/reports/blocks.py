"""The parts that a report is laid out from. Every string in them is plain text, which each format escapes."""

import re
from dataclasses import dataclass, field
from typing import ClassVar

from coevolve.server.queries.report_shapes import FileChange

# Control characters drive terminals, and direction overrides can make one text pass for another.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return visible(" ".join(text.split()))


@dataclass
class Text:
    text: str
    note: str = ""
    """Shown smaller, after it."""
    href: str = ""
    """A page of this server. Files leave it out."""
    tone: str = ""


@dataclass
class Paragraph:
    kind: ClassVar[str] = "paragraph"
    text: str
    style: str = ""
    """lead, muted or warn."""


@dataclass
class Facts:
    kind: ClassVar[str] = "facts"
    rows: list[tuple[str, Text]]
    headline: bool = False


@dataclass
class Table:
    kind: ClassVar[str] = "table"
    head: list[str]
    rows: list[list[Text]]


@dataclass
class Chart:
    """Only HTML draws it, so a table beside it gives the same figures."""

    kind: ClassVar[str] = "chart"
    svg: str


@dataclass
class Diff:
    kind: ClassVar[str] = "diff"
    change: FileChange


@dataclass
class Section:
    kind: ClassVar[str] = "section"
    title: Text
    blocks: list[Block]
    states: list[tuple[str, str]] = field(default_factory=list)
    """Badges, each a state and its words."""


Block = Paragraph | Facts | Table | Chart | Diff | Section


@dataclass
class Document:
    title: str
    subtitle: str
    status: str
    blocks: list[Block]
