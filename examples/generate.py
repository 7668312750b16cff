"""Quantises a pretrained Llama to 4 bits, and generates text with it through fusetir.

    pip install ".[torch]" transformers
    python examples/generate.py [--tokens N] [PROMPT]

The model is downloaded from huggingface.co. Its tokens are checked against those that PyTorch gets
from the same quantised weights.
"""

import argparse
import copy
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fusetir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain why the sky is blue."
GROUP = 32
CAPACITY = 2048


class Quantised(nn.Module):
    """A matrix of 4-bit codes, eight to a word, with a float16 scale for each 32 in a row.

    The values are those of llama.cpp's Q4_0. fusetir unpacks them inside whatever reads them.
    """

    def __init__(self, *parts: Tensor) -> None:
        super().__init__()
        groups = torch.cat(parts).detach().unflatten(1, (-1, GROUP))
        scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
        codes = (groups * scales.reciprocal() + 8.5).nan_to_num(8).clamp(0, 15).int()
        self.shifts = nn.Buffer(torch.arange(0, 32, 4, dtype=torch.int32))
        fields = codes.unflatten(2, (-1, 8)) << self.shifts
        self.words = nn.Buffer(fields.sum(3, keepdim=True, dtype=torch.int32))
        self.scales = nn.Buffer(scales[..., None].half())

    def dense(self) -> Tensor:
        codes = self.words >> self.shifts & 15
        return ((codes - 8.0) * self.scales).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.dense().T


class Layer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.norm, self.mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.qkv = Quantised(*(getattr(attention, f"{name}_proj").weight for name in "qkv"))
        self.out = Quantised(attention.o_proj.weight)
        self.gate_up = Quantised(mlp.gate_proj.weight, mlp.up_proj.weight)
        self.down = Quantised(mlp.down_proj.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the token's key and value, which belong in the last position of `cache`."""
        _, heads, length, width = cache.shape
        qkv = self.qkv(self.norm(x)).view(-1, width)
        first, second = qkv[:-heads].chunk(2, dim=1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=1)
        queries = rotated[:-heads].view(heads, -1, width)
        entry = torch.stack([rotated[-heads:], qkv[-heads:]])
        is_new = torch.arange(length)[:, None] == length - 1
        keys, values = (torch.where(is_new, entry[n, :, None], cache[n]) for n in range(2))
        mixed = (queries @ keys.mT * width**-0.5).softmax(dim=-1) @ values
        x = x + self.out(mixed.flatten())
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2)
        return x + self.down(nn.functional.silu(gate) * up), entry


class Step(nn.Module):
    """From the last of `length` tokens, the logits of the next, and the cache's new entries."""

    def __init__(self, llama: Any, capacity: int) -> None:
        super().__init__()
        model, positions = llama.model, torch.arange(capacity)[None]
        self.table, self.head = (Quantised(x.weight) for x in (model.embed_tokens, llama.lm_head))
        self.layers, self.norm = nn.ModuleList(map(Layer, model.layers)), model.norm
        tables = model.rotary_emb(torch.empty(0), positions)
        self.cos, self.sin = (nn.Buffer(table[0].chunk(2, dim=1)[0]) for table in tables)

    def forward(self, token: Tensor, length: int, caches: list[Tensor]) -> tuple[Tensor, Tensor]:
        x, entries = self.table.dense()[token][0], []
        cos, sin = self.cos[length - 1], self.sin[length - 1]
        for layer, cache in zip(self.layers, caches, strict=True):
            x, entry = layer(x, cos, sin, cache[:, :, :length])
            entries.append(entry)
        return self.head(self.norm(x)), torch.stack(entries)


class Generator:
    """The compiled step, and the cache that it reads where it lies, without a copy."""

    def __init__(self, llama: Any, capacity: int = CAPACITY) -> None:
        config = llama.config
        heads = config.num_key_value_heads
        self.cache = torch.zeros(config.num_hidden_layers, 2, heads, capacity, config.head_dim)
        self.layers = list(self.cache)
        self.step = fusetir.compile(
            Step(llama, capacity),
            example_inputs=(torch.tensor([0]), 2, self.layers),
            dynamic_shapes=(None, torch.export.Dim.DYNAMIC, [None] * len(self.layers)),
        )

    def __call__(self, prompt: Sequence[int]) -> Iterator[int]:
        """The likeliest token after the prompt, and after that one, until the cache is full."""
        tokens = list(prompt)
        for position in range(self.cache.shape[3]):
            logits, entries = self.step([tokens[position]], position + 1, *self.layers)
            self.cache[:, :, :, position] = entries
            if position + 1 == len(tokens):
                tokens.append(int(logits.numpy().argmax()))
                yield tokens[-1]


def with_quantised_weights(llama: Any) -> Any:
    """The model in float32, with the values that `Generator` gives its matrices."""
    llama = copy.deepcopy(llama)
    for weight in llama.parameters():
        if weight.ndim == 2:
            weight.data = Quantised(weight).dense()
    return llama


def in_pytorch(llama: Any, prompt: Sequence[int], most: int) -> list[int]:
    """The likeliest tokens, by transformers' own code."""
    given = torch.tensor([prompt])
    mask = torch.ones_like(given)
    tokens = llama.generate(given, attention_mask=mask, max_new_tokens=most, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def load(prompt: str) -> tuple[Any, Any, list[int]]:
    """The model, its tokenizer, and the tokens of a chat that opens with `prompt`."""
    llama = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": prompt}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    return llama.eval(), tokenizer, tokens["input_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    options = parser.parse_args()
    llama, tokenizer, prompt = load(options.prompt)
    if not 0 < options.tokens <= CAPACITY - len(prompt):
        parser.error(f"after this prompt, there is room for 1 to {CAPACITY - len(prompt)} tokens")
    generate, tokens = Generator(llama), []
    start = time.perf_counter()
    for token in itertools.islice(generate(prompt), options.tokens):
        tokens.append(token)
        if token == tokenizer.eos_token_id:
            break
    rate = (len(prompt) + len(tokens) - 1) / (time.perf_counter() - start)
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"\n{len(tokens)} tokens after a prompt of {len(prompt)}, at {rate:.0f} a second")
    if tokens != in_pytorch(with_quantised_weights(llama), prompt, options.tokens):
        sys.exit("PyTorch gets other tokens from the same weights")
    print("PyTorch gets the same tokens from the same weights")


if __name__ == "__main__":
    main()
