"""The `attnd` command."""

import os
import sys

from attnd.bench.target import BenchError
from attnd.cli.flags import BENCH_FLAGS, FLAGS, Flag
from attnd.cli.invocation import Invocation
from attnd.cli.parser import parse_settings
from attnd.errors import StartupError
from attnd.settings import Settings

__all__ = ["BENCH_FLAGS", "FLAGS", "Flag", "main", "parse_settings"]


def main() -> None:
    asked = parse_settings(sys.argv[1:], os.environ)
    try:
        # Imported only now, so that --help is instant.
        if isinstance(asked, Invocation):
            sys.exit(asked.execute())
        elif isinstance(asked, Settings):
            from attnd.supervisor.main import serve

            serve(asked)
        else:
            from attnd.bench.command import bench

            bench(asked)
    except (StartupError, BenchError) as error:
        sys.exit(f"attnd: {error}")
    except KeyboardInterrupt:  # for `serve`, before the server took over the signal
        sys.exit(130)
