"""The model servers as seen from outside: finding, watching and connecting to them."""
