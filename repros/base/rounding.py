"""How far two sound computations of one step may be apart. The suite's verdicts and `compare` both go by this."""

# The relative L2 error allowed per tensor. In half precision that is about two units in the last place.
TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}
# Against float64, the rounding of the whole forward counts too.
TOLERANCE_FP64 = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
# A bias ahead of BatchNorm has a true gradient of zero, so an error relative to its own norm means nothing.
# No tensor is measured against less than this share of the whole gradient's norm.
FLOOR = 1e-2


# For the L2 distance of two tensors, and the norm to measure it against. It is false for NaN.
def is_within(gap: float, size: float, tolerance: float, floor: float = 0.0) -> bool:
    return gap <= tolerance * max(size, floor)
