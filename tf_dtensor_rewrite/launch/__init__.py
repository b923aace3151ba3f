"""Runs a script in several processes of this machine, as one cluster.

    python -m tf_dtensor_rewrite.launch -n 4 train.py --epochs 3

From Python, that is `launch.run(["train.py", "--epochs", "3"], processes=4)`.
"""

from tf_dtensor_rewrite.launch.supervisor import Outcome, run

__all__ = ["Outcome", "run"]
