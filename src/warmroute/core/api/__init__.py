"""The records and base classes that plugins and the rest of the core share."""
