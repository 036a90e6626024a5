"""The front end of `warmroute epp`: Envoy's external processor."""
