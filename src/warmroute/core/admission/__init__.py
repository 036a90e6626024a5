"""Whether a request may go now, must wait, or is refused."""
