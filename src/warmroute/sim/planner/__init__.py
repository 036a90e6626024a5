"""Finds the cheapest fleet that meets the targets: arithmetic first, then few simulations."""
