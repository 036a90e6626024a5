"""Where a request's time went."""

from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.observe import targets


def spent_ms(flight: RequestLifecycle, now: float) -> dict[str, float]:
    """By stage, in order. The stages add up to its whole time, which ends at `now` if it is open.

    "prefill" includes the server's queue. A reply that is not streamed has "server" in place of
    "prefill" and "decode".
    """
    end = flight.ended_at or now
    start = flight.request.arrived_at or end
    first_token_at = targets.first_token_at(flight) if flight.request.stream else None
    sent = [legs[0].sent_at for legs in flight.attempts] or [end]
    # An attempt that continues a stream is part of its decode.
    last_sent_at = max(at for at in sent if at <= (first_token_at or end) or at == sent[0])
    stages = {"router": (start, sent[0]), "retries": (sent[0], last_sent_at)}
    if flight.request.stream:
        stages["prefill"] = last_sent_at, first_token_at or end
        stages["decode"] = first_token_at or end, end
    else:
        stages["server"] = last_sent_at, end
    loads = [(began, ended or end) for began, ended in flight.load_waits]
    seconds = {"router": 0.0, "adapter": sum(ended - began for began, ended in loads)}
    for name, (began, ended) in stages.items():
        loading = sum(max(min(ended, to) - max(began, since), 0.0) for since, to in loads)
        seconds[name] = ended - began - loading
    return {name: ms for name, each in seconds.items() if (ms := round(each * 1000, 1)) > 0}
