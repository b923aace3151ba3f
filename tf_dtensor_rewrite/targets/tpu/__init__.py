"""The last passes for a program that has a TPU mesh.

per-device program -> stages -> one replica function each -> host graph -> strategy.run
"""

from tf_dtensor_rewrite.targets.tpu.kernels import check_kernels
from tf_dtensor_rewrite.targets.tpu.replicate import backend_for, finish

__all__ = ["backend_for", "check_kernels", "finish"]
