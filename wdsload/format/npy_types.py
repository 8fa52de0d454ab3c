"""How `npy` fields store the types that numpy lacks."""

import numpy as np

# The name keeps any reader from taking the bits for integers.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
