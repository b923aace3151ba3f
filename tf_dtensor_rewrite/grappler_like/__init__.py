"""The passes, one a file, and the pipeline that orders them. `rewrite` runs any of them alone."""

from tf_dtensor_rewrite.grappler_like.pipeline import PASSES
from tf_dtensor_rewrite.grappler_like.standalone import rewrite

__all__ = ["PASSES", "rewrite"]
