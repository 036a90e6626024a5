"""The ways in which a server can fail a request."""

from enum import Enum


class Fault(Enum):
    """A value ends the sentence "The model server ...". A name in lower case is a metric label."""

    REFUSED = "refused the connection"
    UNREACHABLE = "could not be reached"
    UNTRUSTED = "has a certificate that could not be verified"
    BROKEN = "broke the connection"
    GARBLED = "sent a malformed reply"
    SILENT = "did not answer in time"
    SERVER_ERROR = "answered with a server error"
    BUSY = "said that it was full"
    NOT_FOUND = "did not find a model or route that it should have"
    # A status from 300 to 499, from a server that has given no answer while its peers have.
    REJECTED = "rejected requests that its peers accept"
    ERROR_EVENT = "sent an error in place of its answer"
    ABORTED = "aborted the request"
    EMPTY = "ended its reply without an answer"
    ABANDONED = "kept the client waiting until it left"
    # Not the server's fault at all, such as when the router has no file descriptors left.
    LOCAL = "could not be called, because the router is out of sockets or memory"

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def sent(self) -> bool:
        """Whether the request reached the server."""
        return self not in (Fault.REFUSED, Fault.UNREACHABLE, Fault.UNTRUSTED, Fault.LOCAL)

    @property
    def may_have_begun(self) -> bool:
        """Whether the server may be working on the request all the same."""
        return self.sent and not self.may_be_load

    @property
    def may_be_load(self) -> bool:
        """Whether a sound server does this too, when it is full or lacks one adapter."""
        return self in (Fault.BUSY, Fault.NOT_FOUND, Fault.REJECTED)
