"""The default policy against the best of its peers, under many conditions. Simulated."""
