"""Model parallelism for Keras 3 on TensorFlow.

A model is distributed if its weights are sharded. Importing this package hooks Keras, so that such
a model's steps are partitioned and its optimizer's state is sharded. Other models are left alone.
"""

from tf_dtensor_rewrite.keras import files, hooks, processes
from tf_dtensor_rewrite.keras.api import distribute, layout_map, lower, plan, scope
from tf_dtensor_rewrite.keras.auto import Auto
from tf_dtensor_rewrite.keras.parallel import Parallel

__all__ = ["Auto", "Parallel", "distribute", "layout_map", "lower", "plan", "scope"]

hooks.install()
files.install()
processes.install()
