"""Parsing of what travels on the wire. Nothing here does I/O."""
