"""The ways in which kernels behave differently from one kind of device to another.

A rule that replaces a kernel must behave as that kernel would have, so it asks for the trait.
"""

import dataclasses

from tf_dtensor_rewrite.config import Collectives
from tf_dtensor_rewrite.layouts import Mesh


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """How the kernels of one kind of device behave.

    Attributes:
        raises_on_bad_index: Whether an index or a label out of range is an error.
        clamps_bad_index: Whether a read out of range gives the nearest item, and not zeros.
        needs_static_shapes: Whether no shape may depend on data, as that of `Where` does.
        batch_norm_saves_inverse: Whether a batch normalisation in training hands its gradient
            1 / sqrt(variance + epsilon), as cuDNN's does, in place of the variance.
        has_slow_cross_entropy: Whether plain ops beat that kernel on many logits.
        works_row_by_row: Whether a lookup takes time for each row. It then pays to leave out other
            devices' ids first, and to have XLA compile a large update.
        integer_bytes: The size of the integers that collectives add best. A GPU keeps int32 in
            host memory, and a TPU has no 64-bit arithmetic.
        adds_bfloat16: Whether a collective can add bfloat16 values. On GPUs TensorFlow refuses to.
        chunk_bytes: The size of the chunks in which large intermediates are made: enough to hide
            the cost of starting an op, and on a CPU little enough to stay in its last cache.
        collectives_for_one_call: The back end for a program that runs once, as an initializer
            does. On TPUs that is the host's, which saves a compilation.
    """

    raises_on_bad_index: bool = False
    clamps_bad_index: bool = False
    needs_static_shapes: bool = False
    batch_norm_saves_inverse: bool = False
    has_slow_cross_entropy: bool = False
    works_row_by_row: bool = False
    integer_bytes: int = 4
    adds_bfloat16: bool = True
    chunk_bytes: int = 1 << 22
    collectives_for_one_call: Collectives = "auto"


_TRAITS = {
    "CPU": Traits(raises_on_bad_index=True, has_slow_cross_entropy=True, works_row_by_row=True),
    "GPU": Traits(
        adds_bfloat16=False, batch_norm_saves_inverse=True, integer_bytes=8, chunk_bytes=1 << 26
    ),
    "TPU": Traits(
        clamps_bad_index=True,
        needs_static_shapes=True,
        chunk_bytes=1 << 26,
        collectives_for_one_call="local",
    ),
    "": Traits(),
}


def traits_of(mesh: Mesh | None) -> Traits:
    """The traits of a mesh's devices. An abstract mesh has the defaults."""
    return _TRAITS[mesh.device_type if mesh else ""]
