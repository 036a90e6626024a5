"""HTTP connections and TLS. Nothing here knows about routing."""
