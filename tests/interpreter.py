"""Spares Triton's interpreter two chores that change no result, and took over half of its time."""

import dataclasses

from triton.runtime import interpreter


def hasten():
    # It works out every integer sum again in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # At each call of a `jit` function it patches the language again, which lasts until the launch ends.
    launch, call, seen = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__, set()

    def launch_afresh(self, *arguments, **keywords):
        seen.clear()
        return launch(self, *arguments, **keywords)

    def call_patched(self, *arguments, **keywords):
        if self.fn.__module__ in seen:
            return self.rewrite()(*arguments, **keywords)
        seen.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_patched
