"""Every number of the default policy. Costs are in missed targets, called misses.

"Searched" means chosen on development seeds of the simulator, one setting for all workloads.
"""

from pydantic import Field

from warmroute.core import Parameters
from warmroute.core.api.parameters import search


def _weight(default: float, meaning: str) -> float:
    return Field(
        default, ge=0, json_schema_extra=search(default / 4, default * 4), description=meaning
    )


class Weights(Parameters):
    # 1 by definition: a neighbour's miss is a miss.
    harm: float = _weight(1.0, "For each stream that this prefill would push past its TPOT target.")
    # Searched. Below 1, since a request sent to be on time can still miss its TPOT target.
    late: float = _weight(0.6, "For missing its own TTFT target.")
    # The rest are searched.
    tail: float = _weight(5.0, "For each TTFT target of delay beyond what is allowed.")
    miss: float = _weight(4.0, "For avoidable prefill as long as an average request's work.")
    step: float = _weight(5.0, "For a decode step as long as the TPOT target.")
    delay: float = _weight(0.1, "For a TTFT as long as its target, or as ten TPOT targets.")
    slot: float = _weight(4.0, "For taking a server's last adapter slot; less for earlier ones.")
    blocked: float = _weight(6.0, "For having to wait for an adapter slot.")
    transfer: float = _weight(0.06, "For a KV transfer as long as an average request's work.")
    stall: float = _weight(0.3, "Stands in for harm without a TPOT target.")
    # A prefix with a twelfth of one server's share of traffic is copied at half price. Five times
    # this overfills the caches.
    spread: float = _weight(12.0, "How readily a popular prefix is copied to more servers.")
    # Within the limit that P99 TTFT stays within three targets.
    longest_hold: float = Field(2.4, ge=0, description="In TTFT targets; 0 never holds.")


# Estimates

# A first token waits for the step under way, on average half of it, and then takes its own.
STEPS_TO_FIRST_TOKEN = 1.5
# A sequence lengthens a step as much as this much context. A guess that matters for short prompts.
SEQUENCE_TOKENS = 256
# Idle servers within this factor of the usual speed count as alike. Otherwise the one that was
# timed a little faster would get every request under light load.
ALIKE_FACTOR = 1.25
# A prefill that is overdue is expected to take this share of its delay again. A guess.
OVERDUE_SHARE = 0.25
# The share of KV memory that running answers are about to grow into. A guess.
MEMORY_HEADROOM_SHARE = 0.05

# Costs

# Without a TPOT target, streams are held to the TPOT that this share of recent ones got, so the
# policy works on their slow tail whatever the hardware.
IMPLIED_TPOT_SHARE = 0.9
# But to no less than this many steps of an empty server: under light load, that is good enough.
IMPLIED_TPOT_STEPS = 4
# Delay is costed against this many TPOT targets, or the TTFT target if that is less. Otherwise a
# generous TTFT target would let queues grow that no target at all would not. Searched.
DELAY_UNIT_TPOTS = 10
# What `stall` is multiplied by, so that its default weighs as much as `harm`'s.
STALL_SCALE = 1 / 0.3
# A TTFT predicted within this share of its target is safe. Searched.
ON_TIME_SHARE = 0.95
# While many miss, `tail` starts no sooner than this many TTFT targets, even with holding off.
# Searched.
TAIL_FROM_TARGETS = 2.0
# The discount for popular prefixes is steep, because copying middling ones evicts the rest.
SPREAD_EXPONENT = 4
# Using a later copy of a prefix costs this share of making one, so copies contract when load
# falls. A guess that leaves capacity unchanged, like the next two.
LATER_COPY_SHARE = 0.25
# An adapter's slot, shared among the requests in it.
SHARED_SLOT_MISSES = 1.0
# It keeps an idle adapter where it is, even if loading one has seemed to take no time.
ADAPTER_LOAD_MISSES = 0.5
# A read from disk that another server would not need is costed as avoidable prefill is, up to
# this. It outweighs `blocked`, so the request waits for a slot where its adapter is in memory.
MOST_READ_MISSES = 10.0
# A server with this many free slots has time for a read, which then costs at most so much: more
# than another server's last slot, and less than a wait for one.
SPARE_SLOTS, MOST_SPARE_READ_MISSES = 2, 3.5
# A slot with this many requests in it may never become free, so it is not worth waiting for to
# save a read. A guess.
LASTING_SLOT_REQUESTS = 3
# An adapter with this many requests running on one server is popular: it may spread by load alone,
# since many will share the read. Any engine batches fewer with ease.
POPULAR_ADAPTER_REQUESTS = 8
# On a full server: for each request of the adapter that is nearest to leaving, up to a limit.
SLOT_WAIT_MISSES, SLOT_WAIT_REQUESTS = 0.2, 10
# For costing only, until the server has reported its own number. It is vLLM's usual setting.
GUESSED_SLOTS = 4
# What a stream that began late still counts for, since it is someone's answer. A guess.
LATE_STREAM_MISSES = 0.1
# The chance that later prefills make a stream miss, if this one takes all the time that it has to
# spare before `max_tokens`. With 0, every stream is pushed to the brink at no cost. Searched.
SPENT_SLACK_CHANCE = 0.5
# A server that joins a working fleet fills its cache free of `miss` for this long. A guess: a
# few times the stay of a request.
NEWCOMER_SECONDS = 30.0

# Bounds on the work of one decision

MOST_PLACEMENTS_WEIGHED = 12
MOST_STREAMS_SAMPLED = 16
# Only the cheapest are paired, which keeps the work in step with the fleet and not its square.
MOST_PREFILLERS_PAIRED = 4
# In a larger fleet, servers that the cache alone rules out are not costed, and so not explained.
MOST_SERVERS_ALWAYS_COSTED = 16
# In a larger fleet still, this many are costed of those with the best match, and of the rest.
MOST_SERVERS_SAMPLED = 64
# Held requests that one event looks at.
MOST_WAITERS_CHECKED = 4
# Sets of candidates whose roles are remembered: one for each model, in all but odd fleets.
MOST_CANDIDATE_LISTS = 64

# Holding

# Harm above the first is worth waiting for while there is time; above the second, even after.
# Searched.
HARM_WORTH_A_WAIT_MISSES, HARM_WORTH_A_MISS_MISSES = 0.03, 0.45
# A request is made late for the sake of others only while fewer than this share are on target.
# Above it, there is too little to gain for the longer tail.
ATTAINMENT_TO_SACRIFICE = 0.93
# With fewer on target than this, the targets are out of reach and holding only delays.
ATTAINMENT_TO_HOLD = 0.3
# A request that is held while it has time leaves when its TTFT would be this share of its target.
LEAVE_BY_SHARE = 0.8
# A late request stops giving way once the wait is this many TTFT targets, so that no server runs
# out of work before it is decided again.
SHORT_BACKLOG_TARGETS = 0.25
# Events wake a held request. If none does, it is decided again after this many TTFT targets.
LOOK_AGAIN_TARGETS = 0.25
# For harm, it is this many times its wait so far, if longer. That saves a quarter of the decisions
# under overload, and puts as many requests on target.
LOOK_AGAIN_WAITS = 2.0
# A hold shorter than this many TTFT targets is not worth another decision.
SHORTEST_HOLD_TARGETS = 0.01
# A request's claim on a free slot starts at 1, and grows by this much until it is due. Searched.
URGENT_CLAIM = 2.0
# An adapter's claim is that of its most urgent request, plus this share of the others'. More
# favours popular adapters, and puts no more requests on target. Searched.
CROWD_CLAIM_SHARE = 0.2
# A request that is already late has this claim on a free slot, beside 1 for one that is not. The
# claim grows with this power of its lateness in targets, so that it does not starve. Searched.
LATE_CLAIM, LATE_CLAIM_EXPONENT = 1e-3, 4


# The self-check. An error is the mean of |ln(outcome / prediction)|, so 0.69 is a factor of two.

# Predictions are not judged before the model has this many timings.
SAMPLES_TO_TRUST = 30
# Outcomes that an error covers, a second or two of a busy fleet. It starts as so many good ones.
ERROR_MEMORY_OUTCOMES, ERROR_PRIOR_OUTCOMES = 100, 20
# One outcome counts for at most this, a factor of four.
LARGEST_ERROR = 1.4
# Past the first error nothing is held, and a growing share of requests is routed simply; past the
# second, all are. A sound model stays under 0.25 in the simulator, even when overloaded.
DOUBTFUL_ERROR, USELESS_ERROR = 0.45, 0.7
# Added to a TTFT and its prediction before they are compared. Smaller errors change no choice.
TTFT_TOLERANCE_STEPS = 4
# Likewise for the tokens to prefill. Engines and the index round them to blocks.
CACHE_TOLERANCE_TOKENS = 1024
# Unless at least this share of the predicted harm comes true, nothing is held for it, and it
# counts for less.
HARM_CONFIRMED_SHARE = 0.25
# Requests over which harm is counted. Misses are rare, so it takes many.
HARM_MEMORY_REQUESTS = 1000
# For costing, it starts as this many predicted misses that all came true.
HARM_PRIOR_MISSES = 2
# Simple routing splits a request with this much to prefill. Less is not worth a transfer.
SIMPLE_SPLIT_TOKENS = 1024

# Learning speeds

# Round guesses for a mid-sized model on one GPU, in seconds, in the order of `timing.Speeds`.
# A few requests outweigh them.
FIRST_SPEEDS = (0.02, 50e-9, 50e-6, 1e-9, 0.05, 0.005)
# The pull towards each, in samples. It settles what the traffic leaves open. Fixed latency has
# little to do with the hardware, so its guess counts for next to nothing.
FIRST_SPEEDS_PULL_SAMPLES = (0.05, 0.05, 0.05, 0.05, 0.05, 0.0002)
# No speed is fitted below this share of its guess.
SMALLEST_SPEED_SHARE = 0.01
# The hardware may be a hundred times off the guess. The median of these first samples finds its
# scale, before the fit finds its shape. Nothing is held until then. Cold caches do the most harm
# and give few timings, so waiting for more would cost many misses.
SCALE_SAMPLES = 8
# The fit forgets, because the mix of traffic changes what a straight line can explain.
FIT_MEMORY_SAMPLES, PACE_MEMORY_SAMPLES = 1000, 40
# The fit runs after this many samples, and more often at first, for this many rounds. To save CPU.
FIT_BATCH_SAMPLES, FIT_ROUNDS = 32, 10
# If a whole batch of samples is off by this share on average, the servers have changed, and the
# fit keeps only this share of its memory. A sound fit is off by under 0.2.
STALE_FIT_ERROR, STALE_FIT_KEPT_SHARE = 0.35, 0.5
# A recording's speeds are corrected for crowding if, among this many answers, the most crowded
# third had this many times the context of the emptiest, and steps longer by this share than the fit
# explains. A smaller difference may be noise, which a plan for a higher load would multiply.
CROWDING_LEAST_ANSWERS, CROWDING_LEAST_CONTEXT_FACTOR, CROWDING_LEAST_STEP_SHARE = 45, 1.5, 0.1
# A new server's usual speed counts as this many samples.
PACE_PRIOR_SAMPLES = 3
# A sample counts as within these multiples of its prediction, so no odd reply moves much.
SAMPLE_RATIO_RANGE = (0.4, 1.6)
# No server counts as faster than this share of the usual time. GPU generations differ by less.
FASTEST_PACE = 0.2
# A server that has had no work for this long is no longer trusted to differ: its pace is raised
# to this power now and then. Guesses.
FORGIVE_SECONDS, FORGIVE_EXPONENT = 30.0, 0.8
# A stream whose client left after this many times its expected duration had stalled. A guess.
STALLED_FACTOR = 4
# Every request is timed until the fit's memory is full, and a new server's first ones are too.
# After that a server is sampled this often at most, to save CPU.
EAGER_SERVER_SAMPLES, SAMPLE_EVERY_SECONDS = 20, 0.5
# A TTFT is a sample only if other prefills can explain no more than this share of it.
OVERLAP_SHARE = 0.2
# A shorter answer says too little about a step.
SHORTEST_TIMED_ANSWER_TOKENS = 8
# Prompt tokens that an engine takes in one step: vLLM's default for a large GPU. The guess counts
# as this many batches, and what is learned stays within the range that engines are run with.
FIRST_BATCH_TOKENS, PRIOR_BATCHES, BATCH_TOKENS_RANGE = 8192, 2, (256, 16384)
# It is learned from this many recent prefills of at least this size, by watching so many streams.
BATCH_MEMORY_PREFILLS, SHORTEST_WATCHED_PREFILL_TOKENS, MOST_STREAMS_WATCHED = 100, 2048, 8
# A server with a standing queue has full batches if prefill takes this share of its time. A guess.
FULL_BATCHES_SHARE = 0.3
# Seconds a token within a host, rack, zone, region, and apart or unlabelled. Guesses.
FIRST_TRANSFER_SECONDS = (2e-6, 5e-6, 10e-6, 10e-6, 10e-6)
# Each transfer of at least this size moves its estimate by this factor, towards the median.
SHORTEST_TIMED_TRANSFER_TOKENS, TRANSFER_STEP_FACTOR = 1024, 1.1
# A model that is frozen for a test learns from this many samples first.
SAMPLES_BEFORE_FREEZING = 300

# Learning what is in host memory

# The ranks, by recency on a server, at which bands of adapters end. Loads are timed for each band.
# They double, so that a few cover the sizes that host memory is given.
RECENCY_BANDS_ADAPTERS = (8, 16, 32, 64, 128, 256)
# A band's load time is the median of its latest timings, once it has a few, to ignore odd ones.
LOAD_MEMORY_SAMPLES, LOAD_SAMPLES_TO_TRUST = 15, 5
# Old adapters must load slower than recent ones by this long, and by this share of the recent ones'
# time, to count as read from disk. Less may be noise of a step or two.
SHORTEST_READ_SECONDS, SHORTEST_READ_SHARE = 0.04, 0.5

# Learning the traffic

# Requests that the running means and the lists of answer lengths cover.
TRAFFIC_MEMORY_REQUESTS = 200
# One answer's length or TPOT counts as at most this many times the largest of the others.
RUNAWAY_FACTOR = 2
# Requests in each of the two windows that a prefix's popularity covers.
POPULARITY_WINDOW_REQUESTS = 500
# A guess that spans chat's usual range. Real answers push it out.
FIRST_ANSWER_TOKENS = (16, 32, 64, 96, 128, 192, 256, 512)
# Answers that the tokens an event covers, and the factor by which one may differ from the rest.
EVENT_MEMORY_ANSWERS, EVENT_RATIO_FACTOR = 30, 4.0
# Below the first number of tokens an event, events are tokens: the rest is noise. Above the
# second, they are too coarse to count tokens by.
SINGLE_EVENT_TOKENS, COARSE_EVENT_TOKENS = 1.25, 6.0
# The generation counter gives a stream's tokens if scrapes cover this share of its time.
SCRAPED_SHARE = 0.5
