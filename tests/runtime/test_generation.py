"""The machinery of examples/generate.py, on a tiny Llama with random weights."""

import pytest

from fusetir.frontends.models import import_model
from tests.cpu.support import scheduled
from tests.gpu.support import templates

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def test_a_layer_that_unpacks_in_pytorch_is_one_kernel():
    from examples.generate import Quantised

    mod = import_model(Quantised(torch.randn(64, 128)), example_inputs=torch.randn(128))
    assert templates(scheduled(mod)) == ["quantised"]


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
        eos_token_id=None,
    )
    llama = transformers.LlamaForCausalLM(config).eval()
    ours, theirs = generate.Generator(llama, capacity=24), generate.with_quantised_weights(llama)
    # The second prompt finds the first one's entries in the cache.
    for prompt in [5, 17, 3], [40]:
        tokens = list(ours(prompt))
        assert len(tokens) == 25 - len(prompt) and len(set(tokens)) > 5
        assert tokens == generate.in_pytorch(theirs, prompt, len(tokens))
