"""Which servers a request may go to, and the cycle that picks one."""
