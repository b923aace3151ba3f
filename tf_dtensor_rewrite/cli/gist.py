"""Shortens one of TensorFlow's errors to the line that names the cause."""

import re

_INTERNALS = re.compile(
    r"\{\{.*?\}\}|\[Op:.*|\[\[.*|\d+ (successful operations|derived errors).*|"
    r"Original stack trace(?s:.*)"
)


def gist(error: Exception) -> str:
    text = _INTERNALS.sub("", getattr(error, "message", None) or str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [type(error).__name__]
    # The cause of an error inside a graph comes last, after the stack of the op that raised it.
    return lines[-1 if lines[0].startswith("Graph execution error") else 0][:400]
