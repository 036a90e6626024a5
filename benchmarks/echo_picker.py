"""The least that a grpc.aio picker can do: name one server, and send every byte back.

Usage: python -m benchmarks.echo_picker PORT DESTINATION
"""

import sys

import grpc
import uvloop
from envoy.service.ext_proc.v3 import external_processor_pb2_grpc as service
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingResponse

from warmroute.extproc import messages


class Echo(service.ExternalProcessorServicer):
    async def Process(self, _, context):
        parts = []
        while message := await context.read():
            kind = message.WhichOneof("request")
            if kind == "response_body":
                answer = ProcessingResponse()
                piece = answer.response_body.response.body_mutation.streamed_response
                piece.body = message.response_body.body
                piece.end_of_stream = message.response_body.end_of_stream
                await context.write(answer)
                if piece.end_of_stream:
                    return
            elif kind == "response_headers":
                await context.write(ProcessingResponse(response_headers={}))
            elif kind == "request_body":
                parts.append(message.request_body.body)
                if message.request_body.end_of_stream:
                    await context.write(ROUTED)
                    for answer in messages.pieces("request_body", b"".join(parts), True):
                        await context.write(answer)


async def main():
    server = grpc.aio.server()
    service.add_ExternalProcessorServicer_to_server(Echo(), server)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    ROUTED = messages.routed(sys.argv[2], {}, ())
    uvloop.run(main())
