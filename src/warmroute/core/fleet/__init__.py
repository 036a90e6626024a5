"""The servers: which exist, which are alike, what is open on each, and which are in service."""
