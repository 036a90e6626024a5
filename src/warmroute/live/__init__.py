"""What a running router needs besides a front end: clock, sockets, scraping, admin port."""
