# Run benchmarks one at a time, on a quiet machine. See docs/benchmarks.md.
.PHONY: bench-overhead bench-scale bench-policies bench-robustness bench-live bench-client bench-events bench-overload \
	bench-picker bench-tokens bench-replicas bench-sharing bench-faults bench-scrape bench-adapters bench-background

# A folder with Mooncake's conversation_trace.jsonl and synthetic_trace.jsonl.
TRACES ?= ../shared/data/traces
# A folder with the tables of GPU timings, and llm-d's published figures.
TIMINGS ?= ../shared/data/timings
.PHONY: bench-profiles bench-replay
# A folder with traces/ and more-traces/. docs/benchmarks.md lists their files.
DATA ?= ../shared/data
# Conditions of bench-robustness or bench-agents, rules of bench-ablation, or parts of
# bench-interfaces. Empty is all.
ONLY ?=
# Seeds of bench-robustness. Empty is its three held-out seeds.
SEEDS ?=
# A commit whose router bench-overhead measures too, in the same run.
AGAINST ?=
PARTS ?= adapters orders

bench-overhead: .venv/dev .peers/ready .peers/older/ready
	$(BIN)/python -m benchmarks.overhead $(if $(AGAINST),--against $(AGAINST))

bench-tokens: .venv/dev .peers/ready .peers/older/ready
	$(BIN)/python -m benchmarks.tokens

bench-scale: .venv/dev
	$(BIN)/python -m benchmarks.scale

bench-scrape: .venv/dev
	$(BIN)/python -m benchmarks.scrape

bench-policies: .venv/dev
	$(BIN)/python -m benchmarks.policies $(TRACES) $(PARTS)

bench-profiles: .venv/dev
	$(BIN)/python -m benchmarks.profiles check $(TIMINGS)

bench-replay: .venv/dev
	$(BIN)/python -m benchmarks.replay $(TIMINGS)

# Results are kept by commit, so that a run that was stopped goes on where it was.
bench-robustness: .venv/dev
	$(BIN)/python -m benchmarks.robustness $(DATA) ours report $(if $(ONLY),--only $(ONLY)) \
		$(if $(SEEDS),--seeds $(SEEDS)) \
		--results build/robustness-$(shell git describe --always --dirty).jsonl

.PHONY: bench-ablation bench-shortcuts
bench-ablation: .venv/dev
	$(BIN)/python -m benchmarks.ablation $(DATA) $(if $(ONLY),--only $(ONLY))

bench-shortcuts: .venv/dev
	$(BIN)/python -m benchmarks.shortcuts

# The rivals' results are kept when only our policy changes. `set -f` is for patterns in ONLY.
.PHONY: bench-agents
bench-agents: .venv/dev
	set -f; $(BIN)/python -m benchmarks.agents $(DATA)/agent-sessions/traces.tar.xz \
		rivals ours report $(if $(ONLY),--only $(ONLY))

bench-adapters: .venv/dev
	$(BIN)/python -m benchmarks.adapters

bench-live: .venv/dev .peers/ready
	$(BIN)/python -m benchmarks.live $(TRACES)

.PHONY: bench-live-agents
bench-live-agents: .venv/dev .peers/ready
	$(BIN)/python -m benchmarks.live_agents $(DATA)/agent-sessions/traces.tar.xz

.PHONY: bench-live-tiers
bench-live-tiers: .venv/dev .peers/ready
	$(BIN)/python -m benchmarks.live_tiers $(DATA)/agent-sessions/traces.tar.xz

bench-client: .venv/dev .real/ready
	$(BIN)/python -m benchmarks.client
	$(BIN)/python -m benchmarks.big_trace

bench-events: .venv/dev
	$(BIN)/python -m benchmarks.kv_events

bench-background: .venv/dev
	$(BIN)/python -m benchmarks.background

bench-overload: .venv/dev
	$(BIN)/python -m benchmarks.overload

bench-picker: .venv/dev .venv/envoy .real/k8s
	$(BIN)/python -m benchmarks.picker

bench-replicas: .venv/dev .peers/ready .real/k8s
	$(BIN)/python -m benchmarks.replicas

bench-sharing: .venv/dev .real/k8s
	$(BIN)/python -m benchmarks.sharing

bench-faults: .venv/dev .venv/envoy .peers/ready
	$(BIN)/python -m benchmarks.faults $(TRACES) http healthy

# The CPU benchmarks run an older vllm-router too, and compare with the cheaper.
.peers/older/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q vllm-router==0.1.14
	touch $@

.peers/ready: benchmarks/requirements.txt
	$(PYTHON) -m venv .peers/python
	.peers/python/bin/pip install -q -r $<
	micromamba create -q -y -p $(abspath .peers/nginx) -c conda-forge nginx
	touch $@

.PHONY: bench-scaling bench-signal
bench-scaling: .venv/dev
	$(BIN)/python -m benchmarks.scaling $(TRACES)/conversation_trace.jsonl

bench-signal: .venv/dev
	$(BIN)/python -m benchmarks.desired_replicas

.PHONY: bench-plan
bench-plan: .venv/dev
	$(BIN)/python -m benchmarks.plan_limits
	$(BIN)/python -m benchmarks.plan_speeds
	$(BIN)/python -m benchmarks.plan

.PHONY: bench-live-background
bench-live-background: .venv/dev
	$(BIN)/python -m benchmarks.live_background --jobs 3 $(addprefix --only ,$(ONLY))

.PHONY: bench-interfaces
bench-interfaces: .venv/dev .real/k8s bytecode
	$(BIN)/python -m benchmarks.interfaces $(if $(ONLY),--only $(ONLY))
