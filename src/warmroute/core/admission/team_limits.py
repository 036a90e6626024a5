"""Holds each team to its token rate and its number of open requests.

A team's allowance fills at its rate. A request is admitted whenever the team is not in debt, and is
charged an estimate at once, so the requests of a burst count against each other. The charge is
corrected when it has a server, while its stream runs, and when it ends. Every process keeps the
whole account, by adding what its peers report to what it has charged itself.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import msgspec

from warmroute.core.api.request import MOST_TOKENS, Refusal
from warmroute.core.api.team import Team

# How much allowance an idle team saves up. It keeps any one minute within a tenth of the rate.
BURST_SECONDS = 5.0
# Clients that are turned away are given turns one after another, up to this far ahead.
# OpenAI's and Anthropic's libraries ignore a longer Retry-After.
MAX_LINE_SECONDS = 60.0
# Guesses. The first is for a request that sets no limit on its answer. The second is for agents,
# which set a limit of tens of thousands and use little of it.
UNSTATED_OUTPUT_TOKENS, MAX_ASSUMED_OUTPUT_TOKENS = 1024, 4096
# Estimates follow about the last twenty requests.
_KEPT_SHARE = 0.95


class Use(msgspec.Struct, array_like=True, gc=False):
    """One process's news about a team. A new field must come last and have a default."""

    open_requests: int = 0
    # Tokens since its last message: charged on admission, added or given back later, and asked
    # for by requests that were turned away.
    admitted: float = 0.0
    corrected: float = 0.0
    turned_away: float = 0.0
    # The team's whole debt in tokens. It is told only after a peer has asked.
    owed: float = 0.0


class _Ratio:
    """Of the tokens that requests turned out to use, to those that their bodies suggested."""

    def __init__(self) -> None:
        self.value = 1.0
        self._used = self._suggested = 0.0

    def learn(self, used: float, suggested: float) -> None:
        if suggested:
            self._used = self._used * _KEPT_SHARE + used
            self._suggested = self._suggested * _KEPT_SHARE + suggested
            self.value = self._used / self._suggested


class _Account:
    def __init__(self, team: Team) -> None:
        self.team = team
        # The part of its limits that this replica may use.
        self.share = 1.0
        self.tokens_per_minute = float(team.tokens_per_minute)
        self.open_here = 0
        self.open_at_peers: dict[str, int] = {}
        self.prompt_ratio, self.output_ratio = _Ratio(), _Ratio()
        # Of what its recent prompts were charged, to their tokens.
        self.cache_discount = _Ratio()
        # When the team is out of debt. A time in the past means that it has saved some allowance.
        self._clear_at = -math.inf
        # The first turn that was given to a waiting client, and the end of the last.
        self._promised_at, self._line_ends_at = math.inf, -math.inf

    @property
    def max_open_requests(self) -> int:
        """0 for no limit. A share never locks a team out."""
        most = self.team.max_open_requests
        return most if self.share == 1 or not most else max(1, int(round(most * self.share, 6)))

    def may_start(self, now: float) -> bool:
        """A correction that came after a client was told when to return does not delay it."""
        return now >= self._clear_at or now >= self._promised_at

    def owed(self, now: float) -> float:
        return max(0.0, self._clear_at - now) * self.tokens_per_minute / 60

    def weighed(self, prompt_tokens: float, cached_tokens: float) -> float:
        spared = min(cached_tokens, prompt_tokens) * (1 - self.team.cached_token_weight)
        return prompt_tokens - spared

    def start(self, tokens: float, now: float) -> None:
        if self._clear_at <= now - BURST_SECONDS:  # Those who were given turns have not come.
            self._line_ends_at = -math.inf
        self._promised_at = math.inf
        self.charge(tokens, now)

    def charge(self, tokens: float, now: float) -> None:
        self._clear_at = max(self._clear_at, now - BURST_SECONDS) + self._seconds(tokens)

    def owe_at_least(self, tokens: float, now: float) -> None:
        self._clear_at = max(self._clear_at, now + self._seconds(tokens))

    def give_turn(self, tokens: float, now: float) -> float:
        """When a request that is turned away should return: after those turned away before it."""
        self._promised_at = min(self._promised_at, self._clear_at)
        turn_at = max(self._clear_at, min(self._line_ends_at, now + MAX_LINE_SECONDS))
        self._line_ends_at = turn_at + self._seconds(tokens)
        return turn_at

    def change(self, team: Team, share: float, now: float) -> None:
        """A debt is kept, and paid off at the new rate."""
        owed, rate_before = self.owed(now), self.tokens_per_minute
        self.team, self.share = team, share
        self.tokens_per_minute = team.tokens_per_minute * share
        if self.tokens_per_minute != rate_before:
            self._clear_at = now + self._seconds(owed) if owed else self._clear_at
            self._line_ends_at = -math.inf

    def _seconds(self, tokens: float) -> float:
        rate = self.tokens_per_minute
        return tokens * 60 / rate if rate else 0.0


@dataclass(slots=True, eq=False)
class Reservation:
    """An admitted request, until `TeamLimits.settle`."""

    account: _Account
    # In tokens: what its body suggested, and what the team has been charged for it so far.
    suggested_prompt: float
    suggested_output: float
    prompt: float
    output: float
    # How much of its prompt its server is predicted to have cached.
    cached_share: float = 0.0


class TeamLimits:
    def __init__(self) -> None:
        # Called when there is something to `take`. None if this process has no peers.
        self.on_news: Callable[[], None] | None = None
        # By team, what peers have yet to be told.
        self.news: dict[str, Use] = {}
        # Only teams that have a limit have an account.
        self._accounts: dict[str, _Account] = {}
        self._share = 1.0

    def use(self, teams: Iterable[Team], now: float) -> None:
        """A team keeps its account for as long as it keeps its name and some limit."""
        before, self._accounts = self._accounts, {}
        for team in teams:
            if team.tokens_per_minute or team.max_open_requests:
                account = self._accounts[team.name] = before.get(team.name) or _Account(team)
                account.change(team, self._share, now)

    def keep_to(self, share: float, now: float) -> None:
        """Leaves the rest of every limit to the replicas whose use cannot be heard."""
        if share != self._share:
            self._share = share
            for account in self._accounts.values():
                account.change(account.team, share, now)

    def admit(
        self, name: str, prompt_tokens: float, max_output_tokens: int | None, now: float
    ) -> Reservation | None:
        """None if the team has no limit. Raises Refusal.

        `max_output_tokens` is 0 if the request generates nothing, and None if it sets no limit.
        """
        if (account := self._accounts.get(name)) is None:
            return None
        stated = UNSTATED_OUTPUT_TOKENS if max_output_tokens is None else max_output_tokens
        stated = min(stated, MAX_ASSUMED_OUTPUT_TOKENS)
        prompt = prompt_tokens * account.prompt_ratio.value * account.cache_discount.value
        output = stated * account.output_ratio.value
        if not account.may_start(now):
            turn_at = account.give_turn(prompt + output, now)
            self._news_of(account).turned_away += prompt + output
            raise _over_rate(account.team, math.ceil(turn_at - now))
        most = account.max_open_requests
        if most and account.open_here + sum(account.open_at_peers.values()) >= most:
            message = f'The team "{name}" is at its limit of {most:,} open requests.'
            raise Refusal(429, "too_many_open_requests", message)
        account.open_here += 1
        account.start(prompt + output, now)
        self._news_of(account).admitted += prompt + output
        return Reservation(account, prompt_tokens, stated, prompt, output)

    def placed(self, reservation: Reservation, cached_share: float, now: float) -> None:
        """It has a server. Until now it was taken to be as warm as the team's recent prompts."""
        account = reservation.account
        tokens = reservation.suggested_prompt * account.prompt_ratio.value
        prompt = account.weighed(tokens, tokens * cached_share)
        self._correct(account, prompt - reservation.prompt, now)
        reservation.prompt, reservation.cached_share = prompt, cached_share

    def streamed(self, reservation: Reservation, output_tokens: int, now: float) -> None:
        """Charges for what an open stream has produced beyond its estimate."""
        if output_tokens > reservation.output:
            self._correct(reservation.account, output_tokens - reservation.output, now)
            reservation.output = output_tokens

    def settle(
        self,
        reservation: Reservation,
        prompt_tokens: float,
        output_tokens: float,
        now: float,
        exact: bool,
        cached_tokens: float | None = None,
    ) -> None:
        """Call it once. Later estimates learn from the counts if they are `exact`.

        `cached_tokens` is None if the server did not say. The prediction then stands.
        """
        account = reservation.account
        account.open_here -= 1
        if cached_tokens is None:
            cached_tokens = prompt_tokens * reservation.cached_share
        prompt = account.weighed(prompt_tokens, cached_tokens)
        self._correct(
            account, prompt + output_tokens - reservation.prompt - reservation.output, now
        )
        account.cache_discount.learn(prompt, prompt_tokens)
        if exact:
            account.prompt_ratio.learn(prompt_tokens, reservation.suggested_prompt)
            account.output_ratio.learn(output_tokens, reservation.suggested_output)

    # Between peers

    def take(self) -> dict[str, Use]:
        news, self.news = self.news, {}
        for name, use in news.items():
            if account := self._accounts.get(name):
                use.open_requests = account.open_here
        return news

    def tell_all(self, now: float) -> None:
        """For a peer that is new, or has missed a message."""
        for account in self._accounts.values():
            if account.open_here or account.owed(now):
                self._news_of(account).owed = account.owed(now)

    def hear(self, peer: str, news: Mapping[str, Use], now: float) -> None:
        for name, use in news.items():
            account = self._accounts.get(name)
            tokens = abs(use.admitted) + abs(use.corrected) + abs(use.turned_away) + abs(use.owed)
            if not (account and tokens < MOST_TOKENS):  # Nor is NaN.
                continue
            account.open_at_peers[peer] = use.open_requests
            if use.admitted:
                account.start(use.admitted, now)
            account.charge(use.corrected, now)
            if use.owed:
                account.owe_at_least(use.owed, now)
            if use.turned_away:
                account.give_turn(use.turned_away, now)

    def forget(self, peer: str) -> None:
        """Its open requests no longer count. What they were charged stands."""
        for account in self._accounts.values():
            account.open_at_peers.pop(peer, None)

    def _correct(self, account: _Account, tokens: float, now: float) -> None:
        account.charge(tokens, now)
        self._news_of(account).corrected += tokens

    def _news_of(self, account: _Account) -> Use:
        name = account.team.name
        if (use := self.news.get(name)) is None:
            use = self.news[name] = Use()
            if self.on_news:
                self.on_news()
        return use


def _over_rate(team: Team, wait_seconds: int) -> Refusal:
    message = (
        f'The team "{team.name}" is over its limit of {team.tokens_per_minute:,} tokens a minute. '
        f"Try again in {wait_seconds:,} s."
    )
    return Refusal(429, "rate_limit_exceeded", message, retry_after_seconds=wait_seconds)
