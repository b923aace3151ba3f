"""Reads the code on the pages of the manual."""

import pathlib
import re

import tensorflow as tf

ROOT = pathlib.Path(__file__).parent.parent
_MirroredStrategy = tf.distribute.MirroredStrategy


def python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def before_and_after(heading):
    """The two whole programs of a section of "Moving from tf.distribute"."""
    start, *sections = (ROOT / "docs/from_tf_distribute.md").read_text().split("\n## ")
    (common,) = python_blocks(start)
    (section,) = (text for text in sections if text.startswith(heading))
    before, after = python_blocks(section)
    return common + before, common + after


def run_program(code, path, **given):
    """The program's globals. It runs from a file, because AutoGraph reads its source."""
    path.write_text(code)
    names = {"__name__": path.stem, **given}
    exec(compile(code, path, "exec"), names)
    return names


def mirrored_strategy(devices):
    """One that uses no collective ops, whose keys two strategies in a process would share."""
    return _MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
