"""One request from arrival to its end, with its retries."""
