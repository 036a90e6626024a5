from warmroute.core import Plugin


class EndpointNotification(Plugin, type="endpoint-notification-source"):
    """Tells plugins when servers come and go. Always on."""

    kind = "source"
