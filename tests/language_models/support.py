"""A small decoder with quantised weights and TVM's paged KV cache."""

from itertools import cycle

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.relax.frontend.nn.llm import kv_cache

HEAD, DTYPE = 64, "float16"
PROMPT = 14
"""Tokens. Decoding then fills the first page of the cache, and begins the second."""


class Linear(nn.Module):
    """Eight 4-bit codes to a word, in rows ("q4") or in columns ("q4kn"), or else "int8"."""

    def __init__(self, k, n, packing):
        self.k, self.n, self.packing = k, n, packing
        codes, dtype, scales = {
            "q4": ((n, k // 8), "uint32", (n, k // 32)),
            "q4kn": ((k // 8, n), "uint32", (k // 32, n)),
            "int8": ((n, k), "int8", (n,)),
        }[packing]
        self.codes, self.scales = nn.Parameter(codes, dtype), nn.Parameter(scales, DTYPE)

    def forward(self, x):
        def nibble(word, k):
            code = (word >> (k % 8 * 4).astype("uint32")) & tirx.const(15, "uint32")
            return code.astype(DTYPE) - tirx.const(7, DTYPE)

        def unpacked(w, s):
            element = {
                "q4": lambda n, k: nibble(w[n, k // 8], k) * s[n, k // 32],
                "q4kn": lambda k, n: nibble(w[k // 8, n], k) * s[k // 32, n],
                "int8": lambda n, k: w[n, k].astype(DTYPE) * s[n],
            }[self.packing]
            return te.compute((self.k, self.n) if by_columns else (self.n, self.k), element)

        by_columns = self.packing == "q4kn"
        dense = op.tensor_expr_op(unpacked, "unpack", [self.codes, self.scales])
        return op.matmul(x, dense if by_columns else op.permute_dims(dense))


class Layer(nn.Module):
    """Two heads share each head of the cache."""

    def __init__(self, width, packings):
        self.heads = width // HEAD
        self.norms = nn.ModuleList([nn.RMSNorm(width, -1, bias=False, dtype=DTYPE) for _ in "ab"])
        self.qkv, self.out, self.up, self.down = (
            Linear(k * width, n * width, packing)
            for (k, n), packing in zip([(1, 2), (1, 1), (1, 6), (3, 1)], cycle(packings))
        )

    def forward(self, x, cache, number):
        qkv = op.reshape(self.qkv(self.norms[0](x)), (*x.shape[:2], 2 * self.heads, HEAD))
        mixed = cache.attention_with_fused_qkv(number, qkv, self.heads, sm_scale=HEAD**-0.5)
        x = x + self.out(op.reshape(mixed, x.shape))
        gate, up = op.split(self.up(self.norms[1](x)), 2, axis=-1)
        return x + self.down(op.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, width, packings, layers, target):
        self.width, self.target = width, target
        self.layers = nn.ModuleList([Layer(width, packings) for _ in range(layers)])

    def prefill(self, x, cache):
        for number, layer in enumerate(self.layers):
            x = layer(x, cache, number)
        return x, cache

    def decode(self, x, cache):
        return self.prefill(x, cache)

    def create_cache(self, sequences, tokens, chunk, page):
        layers, heads = len(self.layers), self.width // HEAD
        return kv_cache.TIRPagedKVCache(
            *("mha", sequences, tokens, chunk, page, 0, relax.ShapeExpr([0, layers]), layers),
            *(heads, heads // 2, HEAD, HEAD, 0, 0, kv_cache.RopeMode.NORMAL, 1, 10000, {}),
            *(tirx.IntImm("int64", 0), HEAD, False, DTYPE, self.target),
        )


def decoder(width, packings, layers, target, entries=("prefill", "decode", "create_cache")):
    """The matrices take the packings in turn. The weights are the last argument, as a tuple."""

    def step(length):
        return {
            "x": nn.spec.Tensor([1, length, width], DTYPE),
            "cache": nn.spec.Object(object_type=kv_cache.PagedKVCache),
            "$": {"param_mode": "packed", "effect_mode": "none"},
        }

    sizes = dict.fromkeys(["sequences", "tokens", "chunk", "page"], int)
    creation = sizes | {"$": {"param_mode": "none", "effect_mode": "none"}}
    spec = {"prefill": step(PROMPT), "decode": step(1), "create_cache": creation}
    model = Decoder(width, packings, layers, tvm.target.Target(target))
    return model.export_tvm(spec={name: spec[name] for name in entries})[0]


def weights_for(mod):
    """Codes of every value, with scales at which each layer about keeps the size of its input."""
    random, weights, size = np.random.default_rng(0), [], 1
    for ty in mod["decode"].params[-1].ty.fields:
        shape, dtype = [int(n) for n in ty.shape.values], str(ty.dtype.dtype)
        if dtype == DTYPE:
            weights.append((random.uniform(0.5, 1.5, shape) * size).astype(dtype))
            size = 1
        else:
            limits = np.iinfo(dtype)
            weights.append(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))
            size = 1 / (1000 if dtype == "int8" else 60)
    return tuple(weights)
