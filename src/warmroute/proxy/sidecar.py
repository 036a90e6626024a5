"""The scheduler of `warmroute sidecar`: the choices were made upstream, and come in headers."""

from collections.abc import Sequence

from warmroute.config import Config
from warmroute.core import Cycle, Endpoint, Parameters, Picker, ProfileHandler, Refusal
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.scheduling import candidates
from warmroute.core.scheduling.scheduler import Profile, Scheduler
from warmroute.proxy.connection import ClientConnection
from warmroute.proxy.reader import Incoming
from warmroute.proxy.server import Proxy
from warmroute.wire import apis

RANK_HEADER = "x-data-parallel-host-port"


class AsTold(Picker):
    """`decoders` are the local ranks, behind `first_port` and the ports after it.

    The fleet's other endpoints are the only peers that may be contacted.
    """

    fleet: Fleet

    def __init__(
        self, decoders: Sequence[Endpoint], first_port: int, samples_prefillers: bool = False
    ) -> None:
        super().__init__("sidecar", Parameters())
        self._decoders, self._samples_prefillers = decoders, samples_prefillers
        self.first_port = first_port

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        ranks = {str(port): e for port, e in enumerate(self._decoders, self.first_port)}
        decoder = ranks.get(cycle.request.header(RANK_HEADER).rpartition(":")[2])
        if decoder is None:
            raise Refusal(400, "unknown_rank", f"{RANK_HEADER} names no port of this sidecar.")
        if decoder not in endpoints:
            raise Refusal(503, "backend_failed", "The decode server is not available.")
        prefillers = self._named(cycle, "x-prefiller-host-port")
        if None in prefillers:
            raise Refusal(403, "peer_not_allowed", "That prefill server is not on the allow-list.")
        if prefillers and cycle.must_split and cycle.request.split_obstacle:
            raise candidates.cannot_split(cycle.request)
        # Those that are down or have just failed are not among `endpoints`.
        if available := [e for e in prefillers if e in endpoints]:
            cycle.prefill = (
                cycle.rng.choice(available) if self._samples_prefillers else available[0]
            )
        if prefillers and cycle.must_split and not cycle.prefill:
            raise Refusal(502, "backend_failed", "The prefill server is not available.")
        encoders = self._named(cycle, "x-encoder-hosts-ports")
        cycle.encoders = [e for e in encoders if e and e in endpoints]
        return [decoder]

    def _named(self, cycle: Cycle, header: str) -> list[Endpoint | None]:
        if not (value := cycle.request.header(header)):
            return []
        peers = {e.address: e for e in self.fleet.endpoints.values() if e not in self._decoders}
        addresses = dict.fromkeys(filter(None, map(str.strip, value.lower().split(","))))
        return [peers.get(address) for address in addresses]


class _Once(ProfileHandler):
    def next_profiles(self, cycle: Cycle) -> Sequence[str]:
        return () if cycle.results else ("decode",)

    def primary(self, cycle: Cycle) -> str:
        return "decode"


def config(picker: AsTold) -> Config:
    """It scrapes nothing, and reads bodies only to change them."""
    scheduler = Scheduler(_Once("sidecar", Parameters()), {"decode": Profile([], [], picker)}, [])
    return Config(scheduler, (), frozenset(), frozenset(), metrics_source=None, discovery=None)


class Sidecar(Proxy):
    """Every route passes through to the engine, which this port stands in for."""

    is_sidecar = True

    async def start(self) -> None:
        self._handler.stored = None
        if engine_key := self._handler.engine_key:
            engine_key.closes_routes = False
        await super().start()

    def handle(self, client: ClientConnection, incoming: Incoming) -> None:
        incoming.headers.setdefault(RANK_HEADER.encode(), b":%d" % self.port)
        super().handle(client, incoming)

    def find_route(self, incoming: Incoming) -> apis.Api:
        return super().find_route(incoming) or apis.UNKNOWN
