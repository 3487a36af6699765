"""An HTTP worker process. A request passes `http`, `middleware`, one of `routes` or `oip`, and `pipeline`.

The `.pyi` files here are only old import paths: see `attnd.compat`.
"""
