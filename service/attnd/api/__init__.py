"""An HTTP worker process. A request passes `http`, `middleware`, one of `routes` or `oip`, and `pipeline`."""
