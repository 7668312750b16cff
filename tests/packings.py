"""Ways to store a quantised matrix, each written once for both TE and NumPy."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op


@dataclass(frozen=True)
class Packing:
    """`(code - zero) * scale`, for a matrix of `n` outputs by `k` terms."""

    bits: int = 4
    storage: str = "uint32"
    group: int | None = 32
    """Terms with one scale; None for a scale for each output."""
    zero: int | str = 7
    """Or "floats" or "codes", for a tensor like the scales."""
    turned: bool = False
    """Whether it is stored as [k, n]."""
    dtype: str = "float16"

    @property
    def per_word(self):
        return np.dtype(_numpy_type(self.storage)).itemsize * 8 // self.bits

    def specs(self, n, k):
        groups = -(-k // (self.group or k))
        found = [((n, -(-k // self.per_word)), self.storage), ((n, groups), self.dtype)]
        if isinstance(self.zero, str):
            found.append(((n, groups), self.dtype if self.zero == "floats" else "uint8"))
        return [(shape[::-1] if self.turned else shape, dtype) for shape, dtype in found]

    def random(self, n, k, seed=0):
        """Every bit of the codes is random."""
        rng, arrays = np.random.default_rng(seed), []
        for shape, dtype in self.specs(n, k):
            if "int" not in dtype:
                values = rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)
            elif arrays:
                values = rng.integers(0, 1 << self.bits, shape)
            else:
                values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
            arrays.append(values.astype(_numpy_type(dtype)))
        return arrays

    def in_numpy(self, k, *arrays):
        """As [n, k], in float64."""
        words, scales, *zeros = (each.T if self.turned else each for each in arrays)
        term = np.arange(k)
        codes = words[:, term // self.per_word]
        if self.per_word > 1:
            codes = codes.astype("int64") >> term % self.per_word * self.bits & (1 << self.bits) - 1
        groups = term // (self.group or k)
        zero = zeros[0][:, groups].astype("float64") if zeros else self.zero
        return (codes.astype("float64") - zero) * scales[:, groups].astype("float64")

    def linear(self, x, *tensors):
        """In Relax, as a call that unpacks and another that multiplies."""
        k = int(x.ty.shape.values[-1])
        dense = relax.BlockBuilder.current().emit_te(lambda *given: self.in_te(k, *given), *tensors)
        return op.matmul(x, dense if self.turned else op.permute_dims(dense))

    def in_te(self, k, words, scales, zeros=None):
        def element(output, term):
            def at(tensor, count):
                place = output, term // count
                return tensor[place[::-1] if self.turned else place]

            code, group = at(words, self.per_word), self.group or k
            if self.per_word > 1:
                shift = (term % self.per_word * self.bits).astype(self.storage)
                code = (code >> shift) & tirx.const((1 << self.bits) - 1, self.storage)
            if self.zero == "codes":
                level = (code.astype("int32") - at(zeros, group).astype("int32")).astype(self.dtype)
            elif self.zero == "floats":
                level = code.astype(self.dtype) - at(zeros, group)
            else:
                level = code.astype(self.dtype) - tirx.const(self.zero, self.dtype)
            return level * at(scales, group)

        if self.turned:
            return te.compute((k, words.shape[1]), lambda i, j: element(j, i), "unpacked")
        return te.compute((words.shape[0], k), element, "unpacked")


def _numpy_type(dtype):
    return getattr(ml_dtypes, dtype, dtype)
