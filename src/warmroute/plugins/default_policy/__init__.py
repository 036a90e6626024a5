"""The default policy. It predicts seconds, costs them in missed targets, and checks itself.

picker      the plugin: estimate, cost, choose, hold
parameters  every weight and threshold
estimate    what would happen on one server, in seconds
cost        what that is worth, one function a term; `harm` and `pairs` are parts of it
holding     when a request waits in the router, and what wakes it
simple      prefix-and-load routing, for when the predictions are wrong
tracker     follows the ledger
learning    turns replies into what the five files below need
load        what is on each server
timing      how long work takes
host_memory which adapters must be read from disk, and how long that takes
traffic     what requests and answers are like
self_check  how far predictions are from outcomes
"""
