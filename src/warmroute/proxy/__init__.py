"""The front end of `warmroute serve`: an HTTP/1.1 proxy over the core."""
