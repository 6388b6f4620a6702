"""Triton's interpreter patches its language anew at every call of a device function.

That takes a fifth of its time. Once for each module in a launch has the same effect.
It also works out whether each integer overflows, and outside debug mode drops the answer.
"""

from dataclasses import replace

from triton.runtime import interpreter


def patch_once_a_launch():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    numpy_type, known = interpreter._get_np_dtype, {}

    def remembered_type(dtype):  # It would build its table anew for each value.
        if (name := dtype.scalar.name) not in known:
            known[name] = numpy_type(dtype)
        return known[name]

    interpreter._get_np_dtype = remembered_type
    patched, launch = set(), interpreter.GridExecutor.__call__

    def launch_afresh(self, *args, **options):
        patched.clear()
        return launch(self, *args, **options)

    def call(self, *args, **options):
        if self.fn.__module__ not in patched:
            interpreter._patch_lang(self.fn)
            patched.add(self.fn.__module__)
        return self.rewrite()(*args, **options)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call
