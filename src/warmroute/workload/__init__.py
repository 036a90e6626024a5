"""Traffic, described without any clock or network, for the simulator and the load generator."""
