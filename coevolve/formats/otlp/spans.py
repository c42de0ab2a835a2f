"""Spans as plain values, from OTLP's two encodings."""

import base64
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
lazy from google.protobuf.message import DecodeError
lazy from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from coevolve.formats.values import as_text
from coevolve.schema.errors import Invalid

Attributes = dict[str, Any]
MAX_ID = 100
MAX_DEPTH = 30
MAX_RESOURCE_ATTRIBUTES = 100
PROJECT_NAMES = ("openinference.project.name", "service.name")
_ERROR = 2
# Grafana Tempo exports `batches`, with the name that scopes had before OTLP 0.15.
_RESOURCES = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_BASE64_ID = re.compile(r"[A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==")


class Event(msgspec.Struct):
    name: str
    attributes: Attributes


class Span(msgspec.Struct):
    """Ids are lower-case hex, and times are seconds since the Unix epoch."""

    trace: str
    id: str
    parent: str
    name: str
    start: float
    end: float
    attributes: Attributes
    events: list[Event]
    failure: str | None
    """The message of an error status."""
    resource: Attributes


def by_trace(spans: Iterable[Span]) -> tuple[dict[str, list[Span]], list[str]]:
    """Each trace's distinct spans, parents first, and the reason for each span that has no place."""
    traces: dict[str, dict[str, Span]] = {}
    faults = []
    for span in spans:
        if all(id_.strip("0") and len(id_) <= MAX_ID for id_ in (span.trace, span.id)):
            traces.setdefault(span.trace, {}).setdefault(span.id, span)
        else:
            faults.append(f"The span {span.name[:100]!r} lacks a valid trace id or span id.")
    ordered = {trace: sorted(own.values(), key=lambda s: (s.start, -s.end)) for trace, own in traces.items()}
    return ordered, faults


def from_protobuf(content: bytes) -> Iterator[Span]:
    try:
        request = ExportTraceServiceRequest.FromString(content)
    except DecodeError as error:
        raise Invalid("The body is not an OTLP trace export request in protobuf.") from error
    for group in request.resource_spans:
        resource = _relevant(_protobuf_attributes(group.resource.attributes))
        for scope in group.scope_spans:
            for span in scope.spans:
                status = span.status
                yield Span(
                    span.trace_id.hex(),
                    span.span_id.hex(),
                    _unless_zero(span.parent_span_id.hex()),
                    span.name,
                    span.start_time_unix_nano / 1e9,
                    span.end_time_unix_nano / 1e9,
                    _protobuf_attributes(span.attributes),
                    [Event(event.name, _protobuf_attributes(event.attributes)) for event in span.events],
                    status.message if status.code == _ERROR else None,
                    resource,
                )


def _protobuf_attributes(pairs: Iterable[Any]) -> Attributes:
    # Most values are text, and asking which kind a value is takes longer than reading it.
    return {pair.key: pair.value.string_value or _protobuf_value(pair.value) for pair in pairs}


def _protobuf_value(value: Any) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_protobuf_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _protobuf_attributes(value.kvlist_value.values)
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
        case kind:
            return getattr(value, kind)


def is_otlp(document: object) -> bool:
    """Whether this parsed JSON is an export request, or a list of them."""
    first = document[0] if isinstance(document, list) and document else document
    groups = _field(first, *_RESOURCES) if isinstance(first, dict) else None
    if not isinstance(first, dict) or not isinstance(groups, list):
        return False
    return "batches" not in first or any(isinstance(group, dict) and _field(group, *_SCOPES) for group in groups)


def from_json(document: Any) -> Iterator[Span]:
    """Also takes what protobuf's own JSON printer writes: base64 ids, and enums by name."""
    try:
        for request in document if isinstance(document, list) else [document]:
            if request and _field(request, *_RESOURCES) is None:
                raise Invalid("This is not an OTLP trace export request: it has no `resourceSpans`.")
            for group in _field(request, *_RESOURCES) or []:
                resource = _relevant(_json_attributes((group.get("resource") or {}).get("attributes")))
                for scope in _field(group, *_SCOPES) or []:
                    for span in scope.get("spans") or []:
                        yield _json_span(span, resource)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise Invalid(f"A span does not have the shape that OTLP's JSON gives it: {str(error)[:200]}.") from error


def _json_span(span: dict[str, Any], resource: Attributes) -> Span:
    status = span.get("status") or {}
    return Span(
        _json_id(_field(span, "traceId", "trace_id")),
        _json_id(_field(span, "spanId", "span_id")),
        _unless_zero(_json_id(_field(span, "parentSpanId", "parent_span_id"))),
        str(span.get("name") or ""),
        int(_field(span, "startTimeUnixNano", "start_time_unix_nano") or 0) / 1e9,
        int(_field(span, "endTimeUnixNano", "end_time_unix_nano") or 0) / 1e9,
        _json_attributes(span.get("attributes")),
        [Event(str(e.get("name") or ""), _json_attributes(e.get("attributes"))) for e in span.get("events") or []],
        str(status.get("message") or "") if status.get("code") in (_ERROR, "STATUS_CODE_ERROR") else None,
        resource,
    )


def _json_id(text: str | None) -> str:
    return base64.b64decode(text).hex() if text and _BASE64_ID.fullmatch(text) else (text or "").lower()


def _json_attributes(pairs: Any, depth: int = 0) -> Attributes:
    return {str(pair["key"]): _json_value(pair.get("value"), depth) for pair in pairs or []}


def _json_value(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise Invalid(f"An attribute is nested more than {MAX_DEPTH} levels deep.")
    for kind, given in (value or {}).items():
        if given is None:
            continue
        match kind.removesuffix("Value").removesuffix("_value"):
            case "array":
                return [_json_value(item, depth + 1) for item in given.get("values") or []]
            case "kvlist":
                return _json_attributes(given.get("values"), depth + 1)
            case "int":
                return int(given)
            case "double":
                return float(given)
            case "bool":
                return given in (True, "true")
            case "string" | "bytes":
                return str(given)
    return None


def _relevant(resource: Attributes) -> Attributes:
    """Only what names a run, a task or a tag, as short text, since it is read again for every span."""
    ours = [key for key in resource if key.startswith("coevolve.")][:MAX_RESOURCE_ATTRIBUTES]
    return {key: as_text(resource[key])[:500] for key in (*ours, *PROJECT_NAMES) if key in resource}


def _field(record: dict[str, Any], *names: str) -> Any:
    return next((record[name] for name in names if record.get(name) is not None), None)


def _unless_zero(id_: str) -> str:
    return id_ if id_.strip("0") else ""
