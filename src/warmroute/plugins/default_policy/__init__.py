"""The default policy. `picker` is the plugin; the other files are what it knows."""
