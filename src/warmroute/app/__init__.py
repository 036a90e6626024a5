"""Wires the other packages into a running router. Only `cli` imports it."""
