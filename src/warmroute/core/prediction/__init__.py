"""How long a request would take on each server, learned from replies.

estimate       what would happen on one server, in seconds
learning       turns replies into what the files below need
load           what is on each server
timing         how long work takes; `crowding` corrects it for other loads
adapter_slots  which adapters are on the GPU
adapter_reads  which must be read from disk, and how long that takes
traffic        what requests and answers are like
self_check     how far predictions are from outcomes
speeds         a copy of the results, for autoscaling, recordings and the dashboard
"""
