"""What the words on the pages mean."""

from warmroute.report import noise
from warmroute.report.capacity import ATTAINMENT, SEED_MARGIN

_LATENCY = {
    "TTFT": "Time to first token: from sending a request until its answer begins.",
    "TPOT": "Time per output token: the mean time between an answer's tokens.",
    "On target": "The share of requests that met every target. A failed request is a miss.",
    "p50, p90, p99": "Percentiles: 50%, 90% or 99% of answered requests took at most this long.",
}
_CAPACITY = {"Capacity": "The highest steady rate at which 90% of requests are on target."}

BENCH = _LATENCY | {
    "Latency": "From sending a request until its answer ends.",
    "Stage": "A part of the run with one load: a rate, or a number of clients that each wait for"
    " their answer. Sent /s is the rate at which its requests really left.",
    "Noise": "How far a figure could be off by chance, at 95% confidence. Requests that share a"
    f" queue are late together, so it comes from how {noise.SLICES} consecutive slices of a stage"
    " differ. It cannot show what changes from one run to the next, or more slowly than a slice.",
}
BENCH_COLUMNS = {
    "Out tok/s": "Output tokens received in each second of a stage's steady part: from when the"
    " first answers have ended until the last request leaves. A stage with no such part is marked"
    " as not steady, and its figure is too low.",
    "Share": "The part of the requests that went to an adapter or a server.",
    "Cached": "The share of prompt tokens that the server said it had in its prefix cache.",
}
SWEEP = {
    "Capacity": _CAPACITY["Capacity"] + " A sweep finds it to within about 8%, and judges each"
    " stage without its first 20% and last 5%. The tables cover whole stages.",
}

COMPARE = _LATENCY | {
    "Brackets": "A figure is the mean over the seeds. Brackets give its lowest and highest value.",
    "Ceiling": "The rate that would fill an ideal fleet: one shared cache, perfect balance, no"
    " limit on adapters and every request on target. A policy can pass it a little by letting"
    " some miss.",
    "Noise": "How far a difference could be off by chance, at 95% confidence, from how it varies"
    " between seeds. In one seed, all policies get the same requests. Seeds of a short trace share"
    " requests, which hides some noise. Errors of the simulator's model are not included.",
    "Hit rate": "The share of prompt tokens found in a server's prefix cache.",
    "Adapter loads": "How often a server had to load a LoRA adapter during the run.",
}
SEARCH = {
    "Capacity": _CAPACITY["Capacity"] + " The search finds it to within about 4%, so a smaller"
    " difference counts as noise.",
}
AGENTS = {
    "Agents": "Sessions at work at once. Each sends its next turn after the answer to its last and"
    " a pause. Capacity is the most agents with 90% of turns on target, to within about 4%.",
    "Turns": "Agents' requests. A turn that failed, or still waited when the run ended, counts"
    " with its wait until then as its TTFT.",
}
# By the column that needs them.
COMPARE_COLUMNS = {
    "gave up": "Turns whose client hung up, as agents do after 300 s without a token.",
    "difference": "How far a policy is behind the one in the first row.",
    "split": "The share of requests whose prefill ran on another server.",
    "lost": "Requests that got no whole answer.",
    "ejections": "How often the router took a server out of service.",
}

PLAN = _LATENCY | {
    "Passes": f"At least {ATTAINMENT + SEED_MARGIN:.0%} of requests are on target in a steady run,"
    f" so that runs on other seeds reach {ATTAINMENT:.0%}.",
    "Limit": "The resource that saves the most servers when it alone is relaxed in the simulation."
    " If several save as many, it is the one with which the fleet then carries the most.",
    "Next cheaper": "The largest fleet of the plan's design that did not pass.",
    "Prefill": "How many of the servers only compute prompts.",
    "Batch": "The most tokens that a server computes in one step.",
    "Slots": "How many LoRA adapters a server runs at once.",
    "Simulated": "A large fleet is scaled up from a simulation of some of its servers.",
    "Noise": "A plan rests on one seed, so it cannot tell how much of a gap is chance."
    " Run it again with another --seed to see.",
}
