"""The two tools from which the hooks into Keras and into checkpoints are made."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

Method = Callable[..., Any]


def wrap(owner: Any, name: str, hook: Method) -> None:
    """Has a method or a module's function call `hook`, with the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, tf.autograph.experimental.do_not_convert(method))


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    """Gives a context variable a value for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
