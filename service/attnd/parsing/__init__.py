"""From a request's body to a checked request, and from its outputs to a response's body. No sockets.

It runs in an HTTP worker, or for a large body in an offload process.
"""
