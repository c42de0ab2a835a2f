"""OpenTelemetry traces, over OTLP/HTTP."""

from typing import Any

import msgspec
from django.http import HttpResponse
lazy from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from coevolve.formats import otlp
from coevolve.schema.errors import Invalid
from coevolve.schema.trajectories import RunName
from coevolve.server.access import Actor
from coevolve.server.actions.traces import ingest_spans
from coevolve.server.api.endpoints import RawBody, decode_body, endpoint

PROTOBUF = "application/x-protobuf"


class TracesQuery(msgspec.Struct):
    run: RunName | None = None
    """The run of the traces that have no `coevolve.run` attribute. By default it is named after the service."""


class PartialSuccess(msgspec.Struct, rename="camel"):
    rejected_spans: str
    error_message: str


class Exported(msgspec.Struct, rename="camel", omit_defaults=True):
    partial_success: PartialSuccess | None = None
    """Present if some spans were refused. The others are stored."""


@endpoint("POST", "/v1/traces", "ingest", body=RawBody, query=TracesQuery, direct=True)
def post_traces(actor: Actor, body: RawBody, query: TracesQuery) -> Exported | HttpResponse:
    """Store spans, sent as `application/x-protobuf` or `application/json`.

    Each trace is a trajectory. Spans may come late or twice. Answers after the commit, in the request's encoding.
    """
    binary = body.content_type in (PROTOBUF, "application/protobuf")
    if not binary and body.content_type != "application/json":
        raise Invalid(f"Send spans with the Content-Type {PROTOBUF} or application/json.")
    spans = otlp.from_protobuf(body.content) if binary else otlp.from_json(decode_body(body.content, dict))
    faults = ingest_spans(actor, spans, query.run or "")
    if binary:
        return HttpResponse(_protobuf_reply(faults), content_type=PROTOBUF)
    return Exported(PartialSuccess(str(len(faults)), faults[0]) if faults else None)


def _protobuf_reply(faults: list[str]) -> Any:
    reply = ExportTraceServiceResponse()
    if faults:
        reply.partial_success.rejected_spans, reply.partial_success.error_message = len(faults), faults[0]
    return reply.SerializeToString()
