from math import inf

from warmroute.core import Hold, Leg, Parameters, Picker, Wiring
from warmroute.plugins.producers.lora_placement import is_adapter
from warmroute.plugins.risk.tracker import STEPS_TO_FIRST_TOKEN, Tracker


class Risk(Picker, type="risk-picker"):
    """x"""

    reads_targets = True

    class Params(Parameters):
        harm: float = 1.0
        late: float = 1.0
        miss: float = 2.5
        step: float = 3.0
        ttft: float = 0.1
        stall: float = 0.0
        slot: float = 3.0
        load: float = 0.3
        blocked: float = 4.0
        hold: float = 2.2
        hold_harm: float = 0.2
        give_up: float = 1.0
        future: float = 1.0
        heat: float = 1.0
        tail: float = 5.0
        kv: float = 0.95
        jit: float = 0.85
        gather: float = 1.0
        own: float = 0.0
        reach: float = 0.5
        implied: float = 7.5
        nt_stall: float = 1.0
        nt_ttft: float = 1.0
        home: float = 0.0
        poll: float = 0.04
        hold_work: float = 0.0

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self.t = wiring.plugin(Tracker)
        self.mean_work = 0.0
        self.n = 0
        self.held: dict = {}
        self.heat: dict = {}

    def pick(self, cycle, endpoints, totals):
        t, P, request, now = self.t, self.params, cycle.request, cycle.now
        a, c, p, q, ld = t.speed.prices
        prompt = t.tokens.tokens(request).total
        blocks, _, size = t.prefix.of(cycle)
        lengths = t.lengths[prompt.bit_length()]
        waited = now - request.arrived_at
        S, T = request.ttft_target, request.tpot_target
        cold = prompt * (p + q * prompt / 2)
        best = min(max(blocks.get(e, 0) for e in endpoints) * size, prompt)
        least = cold - best * (p + q * best / 2)
        if not waited:
            self.n += 1
            self.mean_work += (least + lengths.mean * c * prompt + 1e-9 - self.mean_work) / min(
                self.n, 200
            )
        miss = P.miss / self.mean_work
        if best:
            key = request.derived[t.prefix][0][
                min(best // size, len(request.derived[t.prefix][0])) - 1
            ]
            h, at = self.heat.get(key, (0.0, 0))
            h *= 0.99 ** (self.n - at)
            if not waited:
                self.heat[key] = (h + 1, self.n)
            miss /= 1 + P.heat * h
        model = request.model
        adapter = is_adapter(endpoints[0], model)
        Te = T or P.implied * a
        Se = S or 40 * Te
        k_stall = (P.stall if T else P.nt_stall) / (Te * 155)
        k_ttft = (P.ttft if S else P.nt_ttft) / Se
        rows = []
        for e in endpoints:
            s = t.servers[e]
            f = s.pace.factor
            cached = min(blocks.get(e, 0) * size, prompt)
            work = cold - cached * (p + q * cached / 2)
            cost = miss * (work - least)
            context = s.context + s.foreign + prompt
            blocked = False
            if adapter:
                pl = t.placements.get(e)
                n = pl.active.get(model, 0) if pl else 0
                slots = e.metrics.max_adapters or 1000
                if n:
                    cost += P.gather / (1 + n)
                    blocked = len(pl.active) > slots and model in list(pl.active)[slots:]
                else:
                    cost += P.slot
                    if not pl or model not in pl.loaded:
                        cost += P.load
                        work += ld
                    if pl and len(pl.active) >= slots:
                        blocked = True
                        cost += len(pl.active) - slots + min(min(pl.active.values()), 10) / 5
            if context * s.kv_share > P.kv and s.stays:
                blocked = True
            work *= f
            wait = s.wait(now) if s.pending else 0.0
            step = (a + c * context) * f
            ttft = wait + work + step * STEPS_TO_FIRST_TOKEN
            cost += P.step * step / Te + k_ttft * ttft + k_stall * work * len(s.stays)
            if blocked:
                cost += P.blocked
            elif S:
                x = (waited + ttft) / S
                if x > P.jit:
                    cost += P.late * min((x - P.jit) / (1 - P.jit), 1.0)
            if S and (waited + ttft) / S > P.hold:
                cost += P.tail * ((waited + ttft) / S - P.hold)
            rows.append((cost, cycle.rng.random(), s, wait, work, step, ttft, blocked))
        rows.sort()
        bestcost, chosen, bharm = inf, None, 0.0
        for row in rows:
            cost, _, s, wait, work, step, ttft, blocked = row
            if cost >= bestcost:
                break
            harm = (
                s.harm(now, wait, work, step * P.future, t.tokens_per_event)
                if T and s.stays
                else 0.0
            )
            cost += P.harm * harm
            if cost < bestcost:
                bestcost, chosen, bharm = cost, row, harm
        _, _, s, wait, work, step, ttft, blocked = chosen
        if S and t.speed.samples > 30 and t.attainment > P.reach:
            left = P.hold * S - waited - ttft
            if left > 0:
                if blocked:
                    cycle.hold = Hold(now + min(left + 1e-3, S * (0.25 if adapter else P.poll)))
                    if adapter:
                        self.held.setdefault(model, []).append(
                            (cycle.hold, request.arrived_at + S - ttft, S)
                        )
                elif bharm > P.hold_harm + P.hold_work * work:
                    own = P.jit * S - waited - ttft
                    if bharm > P.give_up or own < -(1 - P.jit) * S:
                        cycle.hold = Hold(now + min(left + 1e-3, S * P.poll))
                    elif own > 0.01 * S:
                        cycle.hold = Hold(now + min(own, S * P.poll))
        return [s.endpoint]

    def on_send(self, leg: Leg) -> None:
        for hold, _, _ in self.held.pop(leg.cycle.request.model, ()):
            hold.wake()

    def on_finish(self, leg: Leg) -> None:
        if not self.held:
            return
        pl = self.t.placements.get(leg.endpoint)
        if (
            not pl
            or leg.cycle.request.model in pl.active
            or len(pl.active) >= leg.endpoint.metrics.max_adapters
        ):
            return
        now, best, name = leg.finished_at, -1.0, None
        for model, holds in list(self.held.items()):
            holds[:] = [h for h in holds if h[0].waiting]
            if not holds:
                del self.held[model]
                continue
            value = 0.0
            for _, due, S in holds:
                value += (
                    1 + self.params.own * (1 - (due - now) / S)
                    if due > now
                    else self.params.home + 0.01 * (now - due) / S
                )
            if value > best:
                best, name = value, model
        if name:
            for hold, _, _ in self.held.pop(name):
                hold.wake()
