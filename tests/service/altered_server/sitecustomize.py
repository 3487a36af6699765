"""On a server's PYTHONPATH: it holds few caches and tensors, and each process fails at a certain scale."""

import sys


def fail_at(scale, given, secret):
    if given == scale:
        raise KeyError(secret)


if "attnd.engine.main" in sys.orig_argv:
    from attnd.ipc import commands

    commands.MAX_CACHES = commands.MAX_TENSORS = 8

    from attnd_kernels.dispatch import Dispatcher

    prepare = Dispatcher.prepare

    def faulty_prepare(self, problem, *arguments):
        fail_at(201, problem.scale, "engine")
        return prepare(self, problem, *arguments)

    Dispatcher.prepare = faulty_prepare
elif {"attnd.api.main", "attnd.offload.main"} & set(sys.orig_argv):
    from attnd.parsing import requests

    check_options = requests._check_cache_options

    def faulty_check(checked):
        fail_at(202, checked.scale, checked.caches)
        check_options(checked)

    requests._check_cache_options = faulty_check
