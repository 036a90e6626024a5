# Run benchmarks one at a time, on a quiet machine. See docs/performance.md.
.PHONY: bench-overhead bench-scale

bench-overhead: .venv/dev .peers/ready
	$(BIN)/python -m benchmarks.overhead

bench-scale: .venv/dev
	$(BIN)/python -m benchmarks.scale

.peers/ready: benchmarks/requirements.txt
	$(PYTHON) -m venv .peers/python
	.peers/python/bin/pip install -q -r $<
	micromamba create -q -y -p $(abspath .peers/nginx) -c conda-forge nginx
	touch $@
