"""Priorities under the default policy: the lower get the room that the higher leave.

plugin      follows the requests, and answers admission and the picker
targets     the latency targets that the higher priorities have come with
room        whether one server can take more of a lower priority
giving_way  which background requests must leave a server that the others need
"""
