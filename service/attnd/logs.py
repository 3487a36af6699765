"""One log format for every process."""

import logging


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", level=logging.WARNING)
    for name in ("attnd", "attnd_kernels"):
        logging.getLogger(name).setLevel(logging.INFO)
