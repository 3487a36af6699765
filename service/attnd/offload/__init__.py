"""The offload processes, for work that would block a worker's event loop: large JSON, and hashes.

`main` runs in each of them, `pool` in the supervisor, and `client` in the HTTP workers.
"""
