"""Turns an EndpointPickerConfig into a scheduler. The names here are public."""

from warmroute.config.document import ConfigError
from warmroute.config.loader import Config, load_file, load_text

__all__ = ["Config", "ConfigError", "load_file", "load_text"]
