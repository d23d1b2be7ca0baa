"""An OpenAI-compatible endpoint.

client -> gateway, in the command's process -> a replica's door -> its engine's own server, on a Unix socket

Ray Serve places, replaces and scales the replicas. Requests go around it, as it costs milliseconds for each part of a
stream, and `demand.py` tells it how many there are.
"""
