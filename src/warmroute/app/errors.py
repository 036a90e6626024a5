"""Why a router could not start, in words for the person who started it."""


class StartError(Exception):
    pass


def cannot_listen(host: str, port: int, flag: str, error: OSError) -> StartError:
    cause = (error.strerror or str(error)).rpartition(": ")[2]
    return StartError(f"cannot listen on {host}:{port}: {cause}. Choose another with {flag}.")
