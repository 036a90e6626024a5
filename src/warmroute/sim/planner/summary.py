"""A planner's answer, fit for JSON."""

from typing import Any

from warmroute.report.recorded import ENGINE_NAME
from warmroute.sim.agent_experiment import AgentPoint
from warmroute.sim.planner.choice import Answer, Question
from warmroute.sim.planner.limit import Limit
from warmroute.sim.planner.sizing import Sized
from warmroute.sim.planner.trial import Outcome

FORMAT_VERSION = 1
_AGENT_FIGURES = ("hit_rate", "mean_ttft", "longest_ttft", "timeouts")


def summary(question: Question, answer: Answer, mean_rate: float) -> dict[str, Any]:
    workload, best = question.base.workload, answer.best
    plan = _fleet(question, best) if best else None
    others = [_fleet(question, s) for s in answer.tried if not best or s.design != best.design]
    if answer.limit and answer.limit.resources:
        (plan or others[0])["limit"] = answer.limit.resources[0].name
    curve = sorted([best, *answer.curve], key=lambda each: each.rate) if best else []
    return {
        "version": FORMAT_VERSION,
        "simulated": True,
        "workload": workload.name,
        "has_adapters": any(workload.adapters) or any(item.adapter for item in workload.trace),
        "seed": question.base.seed,
        "load_unit": question.base.load_unit,
        "mean_rate": mean_rate,
        "rate": question.rate,
        "ttft_target": workload.ttft_target,
        "tpot_target": workload.tpot_target,
        "servers": plan["servers"] if plan else None,
        "plan": plan,
        "limit": answer.limit and _limit(question, answer.limit),
        "other_designs": others,
        "with_host_cache": answer.with_host_cache and _fleet(question, answer.with_host_cache),
        "ruled_out": answer.ruled_out,
        "other_policies": [_fleet(question, each) for each in answer.rivals],
        "curve": [_fleet(question, each) for each in curve if answer.curve],
    }


def _limit(question: Question, limit: Limit) -> dict[str, Any]:
    resources = [{"name": r.name, "change": r.change, "remedy": r.remedy} for r in limit.resources]
    if not limit.relaxed:
        return {"resources": resources}
    fleet = _fleet(question, limit.relaxed)
    figures = {name: fleet[name] for name in ("servers", "prefill_servers", "cost_per_hour")}
    assert limit.relaxed.passed
    scaled = limit.relaxed.passed.simulated_servers < limit.relaxed.passed.servers
    return {"resources": resources, **figures, "scaled": scaled, "rate": limit.load}


def _fleet(question: Question, sized: Sized) -> dict[str, Any]:
    """Its counts include the spares, and are None if no size passed."""
    design, spec, passed = sized.design, sized.design.server.spec, sized.passed
    servers = passed and passed.servers + question.spares_of(design)
    prefill = passed and design.prefill_servers(passed.servers)
    return {
        "engine": design.engine,
        "policy": design.policy,
        "rate": sized.rate,
        "servers": servers,
        "prefill_servers": prefill and prefill + question.spares,
        "spares": question.spares_of(design),
        # The router cannot see how many GPUs a server has.
        "gpus": None if design.engine == ENGINE_NAME else servers and servers * spec.gpus,
        "price": design.price,
        "cost_per_hour": question.cost(sized) if passed and design.price else None,
        "batch_tokens": spec.batch_tokens,
        "adapter_slots": spec.adapter_slots,
        "host_cache_tokens": spec.host_cache_tokens,
        "host_cache_bytes": spec.host_cache_tokens * spec.kv_token_bytes,
        "limit": None,
        "run": passed and _run(sized, passed),
        "next_cheaper": sized.failed and _run(sized, sized.failed),
    }


def _run(sized: Sized, outcome: Outcome) -> dict[str, Any]:
    point = outcome.point
    return {
        "servers": outcome.servers,
        "prefill_servers": sized.design.prefill_servers(outcome.servers),
        "simulated_servers": outcome.simulated_servers,
        "requests": outcome.requests,
        "attainment": point and point.attainment,
        "ttft": point and point.ttft,
        "tpot": point and point.tpot,
        "doubt": outcome.doubt,
    } | {name: getattr(point, name) for name in _AGENT_FIGURES if isinstance(point, AgentPoint)}
