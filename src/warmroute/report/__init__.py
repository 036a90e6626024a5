"""Figures and pages, shared by the simulator and the load generator."""
