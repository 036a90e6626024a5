"""Simulated vLLM servers over real HTTP, for `warmroute fleet`."""
