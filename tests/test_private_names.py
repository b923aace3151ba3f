"""Private names of TensorFlow and Keras change between releases, so each has one module."""

import pathlib
import re

import tf_dtensor_rewrite as dr

PRIVATE = re.compile(r"tensorflow\.(python|core|compiler)|tf\.__internal__|keras(_hub)?\.src")


def test_only_two_modules_reach_into_tensorflow_and_keras():
    modules = pathlib.Path(dr.__file__).parent.rglob("*.py")
    reaching = {module.name for module in modules if PRIVATE.search(module.read_text())}
    assert reaching == {"tf_private.py", "keras_private.py"}
