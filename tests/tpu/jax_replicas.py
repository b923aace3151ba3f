"""A program that runs HLO modules on CPU replicas, for requests that come pickled on stdin.

It is a process of its own because jaxlib and TensorFlow each bring their own XLA.
"""

import functools
import pickle
import sys

import jax
import numpy as np
from jax.extend import backend
from jaxlib import xla_client


@functools.cache
def compiled(module, count):
    order = np.arange(count).reshape(count, 1)
    options = backend.get_compile_options(count, 1, device_assignment=order)
    devices = xla_client.DeviceList(tuple(jax.devices()[:count]))
    return backend.get_backend().compile_and_load(module, devices, options)


def execute(module, count, operands):
    """Operands and results are lists that hold one array for each replica."""
    devices = jax.devices()[:count]
    anywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "replica"), jax.P())
    buffers = [
        jax.make_array_from_single_device_arrays(
            arrays[0].shape, anywhere, list(map(jax.device_put, arrays, devices))
        )
        for arrays in operands
    ]
    results = compiled(module, count).execute_sharded(buffers)
    return [list(map(np.array, each)) for each in results.disassemble_into_single_device_arrays()]


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_enable_x64", True)
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        try:
            reply = execute(*request)
        except Exception as error:
            reply = RuntimeError(str(error))
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
