"""The default policy. It costs the estimates of `core.prediction` in missed targets, or misses.

picker   the plugin: estimate, cost, choose, hold
weights  what each term weighs
cost     what an estimate is worth, one function a term; `harm` and `pairs` are parts of it
holding  when a request waits in the router, and what wakes it
pausing  where a session's turn may go, and whether it must wait for room
sessions the plugin that recognises sessions, and follows them through the caches
priorities  the room that lower priorities and background work get
simple   prefix-and-load routing, for when the predictions are wrong
tracker  the plugin that switches prediction on, and tells it of each request

"Searched" means chosen on development seeds of the simulator, one setting for all workloads.
"""
