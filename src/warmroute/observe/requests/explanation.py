"""A decision record in words and in sorted tables, for the dashboard and for `explain` alike."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from warmroute.core.api.cache_match import ESTIMATED
from warmroute.core.api.faults import Fault
from warmroute.observe import words
from warmroute.observe.requests.request_log import Facts

STAGES = {
    "router": "waiting in the router",
    "paused": "paused for room in a cache",
    "adapter": "waiting for the adapter to load",
    "background": "waiting for room, as background work",
    "retries": "on attempts that failed",
    "prefill": "in the server's queue and prefill",
    "decode": "in decode",
    "server": "on the server",
}
# A smaller share of the time is not worth a mention.
SHARE_MENTIONED = 0.1
# Costs or scores this close, as a share, are a tie.
TIE_SHARE = 0.01

_FAULTS = {fault.label: fault.value for fault in Fault}
_COST_RULE = "The lowest cost wins. A cost is the number of missed targets that a choice risks."
_RANK_RULE = "The lowest cost wins. Here it is only a ranking, by prefix and load."


@dataclass(frozen=True)
class Ranking:
    """The candidates of one profile in one attempt, best first."""

    title: str
    # Which way the figures point.
    rule: str
    columns: list[str]
    rows: list[list[str]]
    # Whether the first row was picked.
    has_pick: bool


@dataclass(frozen=True)
class Explanation:
    # Why the server won. Then, if the request went wrong, how, and where its time went.
    sentences: list[str]
    rankings: list[Ranking]


def of(record: Facts) -> Explanation:
    """`record` is from `request_log.explain`. An older router's lacks some keys."""
    sentences = [
        _why(record),
        *_its_session(record),
        *_failed_attempts(record),
        *_how_it_went(record),
    ]
    attempts = record["attempts"]
    rankings = [
        _ranking(_title(number, len(attempts), name, len(attempt["profiles"])), attempt, profile)
        for number, attempt in enumerate(attempts, 1)
        for name, profile in attempt["profiles"].items()
    ]
    return Explanation(sentences, rankings)


# Why this server


def _why(record: Facts) -> str:
    sent = [attempt for attempt in record["attempts"] if attempt["legs"]]
    if not sent:
        return _why_nowhere(record)
    attempt, server = sent[-1], record["endpoint"]
    profile = attempt["profiles"][attempt["primary"]]
    if profile["picks"][:1] != [server]:
        return f"{server} answered because the gateway fell back to it from {profile['picks'][0]}."
    prefilled = f", with {attempt['prefill']} for the prefill," if attempt["prefill"] else ""
    about = "an estimated " * _is_cache_estimated(attempt)
    reason = _reason_by_session(record, profile, attempt["prefill"] or server, about)
    reason = reason or _reason(profile, {server, attempt["prefill"]}, record.get("adapter"), about)
    return f"{server}{prefilled} won because {reason}."


def _is_cache_estimated(attempt: Facts) -> bool:
    """Only KV events tell what a server has cached."""
    tiers = attempt.get("cached_tokens_by_tier")
    return not tiers or ESTIMATED in tiers


def _why_nowhere(record: Facts) -> str:
    if record["outcome"] == "waiting":
        return "It has no server yet."
    for attempt in record["attempts"]:
        for profile in attempt["profiles"].values():
            if names := _filters_that_dropped(profile):
                return f"It reached no server, because {names} ruled them out."
    return "It reached no server."


def _reason_by_session(record: Facts, profile: Facts, prefiller: str, about: str) -> str:
    """Empty if its session had no part in the choice."""
    (_, winner), *others = _best_first(profile)
    rivals = [facts for _, facts in others if "dropped by" not in facts]
    if not rivals or "price_misses" not in winner:
        return ""
    cached = winner.get("cached_tokens", 0)
    most_elsewhere = max(facts.get("cached_tokens", 0) for facts in rivals)
    is_home = record.get("session_endpoint") == prefiller
    if is_home and cached > most_elsewhere:
        counts = f"{cached:,} tokens of the prompt, against at most {most_elsewhere:,} elsewhere"
        return f"it had the session's cache: {about}{counts}"
    if winner.get("by_session"):
        return "the session's cache cost the least there, given each server's room and load"
    if record.get("session_endpoint") and cached == most_elsewhere:
        return "no server had more of the session cached, and none cost less"
    return ""


def _reason(profile: Facts, chosen: set[str], adapter: str | None, about: str) -> str:
    """A candidate may be a pair of servers. Only those of them that were not chosen are rivals."""
    (_, winner), *others = _best_first(profile)
    rivals = [
        (name, facts)
        for candidate, facts in others
        if "dropped by" not in facts
        and (name := " with ".join(each for each in candidate.split(" > ") if each not in chosen))
    ]
    if not rivals:
        if names := _filters_that_dropped(profile):
            return f"{names} ruled out the other candidates"
        return "no other server could take the request"
    name, rival = rivals[0]
    if "price_misses" in winner:
        return _reason_by_cost(winner, name, rival, adapter, about)
    if "total" not in winner:
        return "the picker chose it; this config scores no server"
    if winner["total"] < rival["total"]:
        return "the picker drew it, although it did not have the highest score"
    if _is_tie(winner["total"], rival["total"]):
        return f"it tied with {name} for the highest score, {winner['total']:.2f}"
    scorers = [key for key in winner if " x " in key]
    scorer = max(scorers, key=lambda key: winner[key] - rival.get(key, 0.0)).rpartition(" x ")[0]
    scores = f"{winner['total']:.2f} against {rival['total']:.2f} for {name}"
    return f"it had the highest score, {scores}, mostly from {scorer}"


def _reason_by_cost(winner: Facts, name: str, rival: Facts, adapter: str | None, about: str) -> str:
    edges = []
    cached, theirs = winner.get("cached_tokens", 0), rival.get("cached_tokens", 0)
    if cached > theirs:
        tokens = f"{about}{cached:,} tokens"
        edges.append(f"had {tokens} of the prompt cached, against {theirs:,} on {name}")
    if winner.get("adapter_loaded") and rival.get("adapter_loaded") is False:
        edges.append(f"had the adapter {adapter} loaded")
    if winner.get("harm_misses", 0.0) < rival.get("harm_misses", 0.0):
        edges.append("would slow fewer running streams")
    if not edges and _is_tie(_cost(winner), _cost(rival)):
        edges.append(f"was as good as {name}, and no server was better")
    if not edges and winner.get("chosen_by") == "prefix and load":
        edges.append(f"had less load than {name}")
    if not edges:
        despite = f", although {name} had more of the prompt cached" * (theirs > cached)
        edges.append(f"had the lowest cost, given the servers' load and speed{despite}")
    return "it " + ", and it ".join(edges)


def _is_tie(one: float, other: float) -> bool:
    return other < inf and abs(one - other) <= TIE_SHARE * max(abs(one), abs(other))


def _filters_that_dropped(profile: Facts) -> str:
    return words.listing([each["name"] for each in profile["filters"] if each["dropped"]])


# How it went


def _its_session(record: Facts) -> Iterator[str]:
    if session := record.get("session"):
        yield f'It belongs to the session "{session}".'
    if paused := record.get("paused_ms"):
        verb = "has been" if record["outcome"] == "waiting" else "was"
        yield f"It {verb} paused for {words.duration(paused)}, to wait for room in a cache."
    if tokens := record.get("recomputed_tokens"):
        count = f"{'an estimated ' * record['recomputed_estimated']}{tokens:,} tokens"
        yield (
            f"It lost the cache that it had on {record['session_endpoint']}: {count} were computed"
            f" again, which takes about {words.duration(record['recomputed_ms'])}."
        )
    if cause := record.get("miss_cause"):
        yield f"Its session keeps missing a cache that has room for it. {words.miss_cause(cause)}"


def _failed_attempts(record: Facts) -> Iterator[str]:
    faults = record.get("faults", ())
    if said := [f"{each['endpoint']} {_FAULTS.get(each['fault'], 'failed')}" for each in faults]:
        yield f"On the way, {words.listing(said)}."


def _how_it_went(record: Facts) -> Iterator[str]:
    grade, spent = record.get("grade"), record.get("spent_ms", {})
    elapsed = words.duration(sum(spent.values()))
    error = words.error(record["outcome"])
    if grade == "rejected":
        by_server = record["outcome"].isdigit()
        yield f"It was rejected: {error}." if by_server else f"The router refused it: {error}."
    elif grade == "failed":
        yield f"It failed after {elapsed} ({error}){_where(spent)}."
    elif grade == "abandoned":
        yield f"It was late when the client gave up, after {elapsed}{_where(spent)}."
    elif grade == "cancelled":
        yield f"The client left after {elapsed}."
    elif grade == "stuck":
        yield f"It is late, and still open after {elapsed}{_where(spent)}."
    elif grade == "slow":
        yield _why_slow(record, spent)
    elif record.get("verdict") == "met":
        yield "It met its targets."


def _why_slow(record: Facts, spent: dict[str, float]) -> str:
    before = {stage: ms for stage, ms in spent.items() if stage != "decode"}
    waited, target = sum(before.values()), record["ttft_target_ms"]
    if "server" in spent:
        took = f"The whole reply took {words.duration(waited)}"
        return f"{took}{', more than its targets allow' * bool(record['verdict'])}{_where(spent)}."
    took = f"The first token took {words.duration(waited)}"
    if record["verdict"] is None:
        return f"{took}{_where(before)}."
    if target and waited > target:
        return f"{took}, against a target of {words.duration(target)}{_where(before)}."
    each = f"{words.duration(record['tpot_ms'])} a token" if record["tpot_ms"] else "too long"
    target = words.duration(record["tpot_target_ms"] or 0)
    return f"Decode took {each}, against a target of {target}{_where(spent)}."


def _where(spent: dict[str, float]) -> str:
    total, longest_first = sum(spent.values()), sorted(spent, key=lambda stage: -spent[stage])
    parts = [
        f"{words.duration(spent[stage])} {STAGES[stage]}"
        for stage in longest_first
        if spent[stage] >= SHARE_MENTIONED * total
    ]
    return f": it spent {words.listing(parts)}" if parts else ""


# The tables


def _title(number: int, attempts: int, profile: str, profiles: int) -> str:
    title = "Candidates" if attempts == 1 else f"Candidates of attempt {number}"
    return title + f", profile {profile}" * (profiles > 1)


def _cost(facts: Facts) -> float:
    """A server that its price alone ruled out costs at least that."""
    return next((facts[key] for key in ("cost_misses", "price_misses") if key in facts), inf)


def _best_first(profile: Facts) -> list[tuple[str, Facts]]:
    servers: dict[str, Facts] = profile["servers"]
    # The default policy marks its pick, which may be a pair of servers.
    marked = [name for name, facts in servers.items() if "chosen_by" in facts]
    pick = (marked or profile["picks"])[:1]

    def rank(name: str) -> tuple[object, ...]:
        facts = servers[name]
        score = -facts.get("total", 0.0)
        return name not in pick, "dropped by" in facts, _cost(facts), score, words.natural(name)

    def with_cache(name: str) -> Facts:
        """A pair's prompt is computed on its first server."""
        cached = servers.get(name.partition(" > ")[0], {}).get("cached_tokens")
        return servers[name] if cached is None else {"cached_tokens": cached} | servers[name]

    # A server that was costed only as half of a pair is no candidate of its own.
    paired = {half for name in servers if " > " in name for half in name.split(" > ")}
    names = [name for name in servers if name not in paired or "price_misses" in servers[name]]
    return [(name, with_cache(name)) for name in sorted(names, key=rank)]


def _ranking(title: str, attempt: Facts, profile: Facts) -> Ranking:
    ranked, has_pick = _best_first(profile), bool(profile["picks"])
    by_cost = any("price_misses" in facts for _, facts in ranked)
    rows = [
        {"server": name, "result": _result(facts, has_pick and not place, by_cost)}
        | (_cost_cells(facts) if by_cost else _score_cells(facts))
        for place, (name, facts) in enumerate(ranked)
    ]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if by_cost:
        rule = _RANK_RULE if ranked[0][1].get("chosen_by") == "prefix and load" else _COST_RULE
    else:
        rule = "The highest total wins." if "total" in columns else "Nothing is scored."
    if "cached tokens" in columns and _is_cache_estimated(attempt):
        rule += " Cached tokens are estimates."
    cells = [[row.get(column, "-") for column in columns] for row in rows]
    return Ranking(title, rule, columns, cells, has_pick)


def _result(facts: Facts, is_pick: bool, by_cost: bool) -> str:
    if is_pick:
        return "chosen"
    if "dropped by" in facts:
        return f"ruled out by {facts['dropped by']}"
    if by_cost and "price_misses" not in facts:
        return "not costed"
    return "no free adapter slot" if facts.get("blocked") else "passed over"


def _cost_cells(facts: Facts) -> dict[str, str]:
    cells = {}
    if "price_misses" in facts:
        cells["cost"] = f"{'' if 'harm_misses' in facts else 'at least '}{cell(_cost(facts))}"
    if "cached_tokens" in facts:
        cells["cached tokens"] = f"{facts['cached_tokens']:,}"
    if "adapter_loaded" in facts:
        cells["adapter"] = "loaded" if facts["adapter_loaded"] else "not loaded"
    return cells


def _score_cells(facts: Facts) -> dict[str, str]:
    keys = sorted((key for key in facts if key != "dropped by"), key=lambda key: key != "total")
    return {heading(key): cell(facts[key]) for key in keys}


def heading(key: str) -> str:
    return re.sub(r"_(ms|misses)$", r", \1", key).replace("_", " ")


def cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 2}f}"
    return "" if value is None else str(value)
