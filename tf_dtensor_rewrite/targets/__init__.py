"""What differs between CPUs, GPUs and TPUs. No other folder asks what kind of device it is on.

`protocol.py` says what a target is, and `traits.py` how each kind of device's kernels behave. Both
lie low in the import layers, so that rules and passes can use them. `catalogue.py` picks a
program's target from `cpu/`, `gpu/` and `tpu/`.
"""
