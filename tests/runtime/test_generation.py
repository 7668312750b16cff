"""The machinery of examples/generate.py, on a tiny Llama with random weights."""

import itertools

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def test_a_quantised_llama_generates_the_tokens_that_pytorch_does():
    from examples import generate

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
    )
    llama = transformers.LlamaForCausalLM(config).eval()
    ours, theirs = generate.Generator(llama, capacity=24), generate.with_quantised_weights(llama)
    # The second prompt finds the first one's entries in the cache.
    for prompt in [5, 17, 3], [40]:
        tokens = list(ours(prompt))
        assert len(tokens) == 25 - len(prompt) and len(set(tokens)) > 5
        assert tokens == list(itertools.islice(generate.in_pytorch(theirs, prompt), len(tokens)))
