"""How many servers the traffic needs."""
