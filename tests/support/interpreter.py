"""Triton's interpreter, without some costs that change no result and take most of its time."""

from dataclasses import replace

from triton.language import core
from triton.runtime import interpreter


def speed_up():
    # It works out every integer sum and product a second time, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    _patch_once_a_launch()
    # It builds a description of the shape anew for each value.
    _reuse_fields(core.block_type, lambda element, shape: (element.name, *map(int, shape)))
    _reuse_fields(core.tensor, lambda handle, kind: kind.name, own="handle")
    numpy_types, numpy_type = {}, interpreter._get_np_dtype
    interpreter._get_np_dtype = lambda kind: (
        numpy_types[kind.name] if kind.name in numpy_types else numpy_types.setdefault(kind.name, numpy_type(kind))
    )


def _patch_once_a_launch():
    """It patches Triton's modules again at each call of a helper."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **keywords):
        scopes.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _reuse_fields(kind, key_of, own=None):
    """Instances with the same key get the same fields, apart from `own`, which is the first argument."""
    build, known = kind.__init__, {}

    def init(self, first, second):
        if (fields := known.get(key := key_of(first, second))) is None:
            build(self, first, second)
            known[key] = {name: value for name, value in vars(self).items() if name != own}
        else:
            vars(self).update(fields)
            if own:
                setattr(self, own, first)

    kind.__init__ = init
