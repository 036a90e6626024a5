"""Reads and builds the messages of ext_proc and of the endpoint picker protocol."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest, ProcessingResponse
from google.protobuf.message import DecodeError

from warmroute.extproc.grpc import INTERNAL, Status

DESTINATION = "x-gateway-destination-endpoint"
# Envoy advises at most 64 KB a message.
PIECE_BYTES = 62_000
# Values of Envoy's BodySendMode.
NONE, FULL_DUPLEX_STREAMED = 0, 4

_OVERWRITE_IF_EXISTS_OR_ADD = 2

Message = Any


def parse(data: bytes, kind: Any = ProcessingRequest) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Status(INTERNAL, "a message could not be parsed") from None


def headers_of(message: Message) -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = {}
    for header in message.headers.headers:
        name, value = header.key.lower().encode(), header.raw_value or header.value.encode()
        found[name] = found[name] + b", " + value if name in found else value
    return found


def subset_of(message: Message) -> frozenset[str] | None:
    """The addresses that the gateway allows, or None if it gives no hint."""
    hint = _metadata(message, "envoy.lb.subset_hint", DESTINATION + "-subset")
    if hint is None:
        return None
    given = [each.string_value for each in hint.list_value.values] or hint.string_value.split(",")
    return frozenset(filter(None, map(str.strip, given)))


def served_by(message: Message) -> str:
    found = _metadata(message, "envoy.lb", DESTINATION + "-served")
    return str(found.string_value) if found else ""


def _metadata(message: Message, namespace: str, key: str) -> Message | None:
    if not message.HasField("metadata_context"):
        return None
    spaces = message.metadata_context.filter_metadata
    return spaces[namespace].fields.get(key) if namespace in spaces else None


def routed(destination: str, put: Mapping[str, bytes], remove: Iterable[bytes]) -> Message:
    message = ProcessingResponse()
    answer = message.request_headers.response
    answer.clear_route_cache = True
    _mutate(answer.header_mutation, {**put, DESTINATION: destination.encode()}, remove)
    message.dynamic_metadata.fields["envoy.lb"].struct_value[DESTINATION] = destination
    return message


def reply_headers(put: Mapping[str, bytes], remove: Iterable[bytes]) -> Message:
    message = ProcessingResponse()
    _mutate(message.response_headers.response.header_mutation, put, remove)
    return message


def pieces(side: str, data: bytes | bytearray, last: bool) -> Iterator[Message]:
    """`side` is request_body or response_body. Only the last piece can end the stream."""
    for start in range(0, len(data) or 1, PIECE_BYTES):
        message = ProcessingResponse()
        piece = getattr(message, side).response.body_mutation.streamed_response
        piece.body = bytes(data[start : start + PIECE_BYTES])
        piece.end_of_stream = last and start + PIECE_BYTES >= len(data)
        yield message


def trailers(side: str) -> Message:
    message = ProcessingResponse()
    getattr(message, side).SetInParent()
    return message


def immediate(status: int, body: bytes, put: Mapping[str, bytes]) -> Message:
    message = ProcessingResponse()
    answer = message.immediate_response
    answer.status.code, answer.body = status, body
    _mutate(answer.headers, {**put, "content-type": b"application/json"}, ())
    return message


def _mutate(mutation: Message, put: Mapping[str, bytes], remove: Iterable[bytes]) -> None:
    mutation.SetInParent()
    for name, value in put.items():
        option = mutation.set_headers.add(append_action=_OVERWRITE_IF_EXISTS_OR_ADD)
        option.header.key, option.header.raw_value = name, value
    mutation.remove_headers.extend(name for name in map(bytes.decode, remove) if name not in put)
