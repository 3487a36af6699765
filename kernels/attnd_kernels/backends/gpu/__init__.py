"""What the Triton back ends share. On the host, a request goes `job.py`, `plan.py`, `launch.py`.

`table.py` defines what the host sends; `work.py`, `scores.py` and `merge.py` are device code that reads it.
"""
