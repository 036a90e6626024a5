"""What the proxy and the Envoy picker share: taking a request in, and relaying its reply."""
