"""Whole PyTorch models: their signatures, their weights, their kernels, and what is refused."""

import numpy as np
import pytest
from tvm import ir

from fusetir.errors import UsageError
from fusetir.frontends.models import import_model
from fusetir.frontends.modules import read_module
from fusetir.passes.precision.api import with_precision
from fusetir.queries import subexpressions
from tests.frontends.support import assert_same, built, launches, needs_own_importers, signature
from tests.frontends.torch_support import Function, assert_matches, randn, torch

nn, Dim = torch.nn, torch.export.Dim
pytestmark = needs_own_importers


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ids", torch.arange(40)[None])
        self.words, self.positions = nn.Embedding(50, 32), nn.Embedding(40, 32)
        self.norm, self.packed, self.head = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 50)
        self.head.weight = self.words.weight

    def forward(self, tokenIds, mask=None, scale=1.0):
        batch, length = tokenIds.shape
        x = self.norm(self.words(tokenIds) + self.positions(self.ids[:, :length]))
        q, k, v = self.packed(x).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)
        x = mixed.transpose(1, 2).reshape(batch, length, 32)
        return {"logits": self.head(x) * scale, "loss": None, "states": (x, x.mean(1))}


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    model, ones = Encoder().eval(), np.ones((1, 7), "int64")
    axes = {0: Dim("batch"), 1: Dim("seq")}
    return model, import_model(
        model,
        example_inputs={"scale": 0.5, "mask": ones, "tokenIds": ones},
        dynamic_shapes={"mask": axes, "tokenIds": axes, "scale": None},
    )


def test_the_signature_is_the_users(encoder):
    main = encoder[1]["main"]
    assert list(signature(encoder[1]).items()) == [
        (n, ["batch", "seq"]) for n in ("tokenIds", "mask")
    ]
    assert list(main.attrs["fusetir.output_names"]) == ["logits", "states.0", "states.1"]
    assert dict(main.attrs["tir_var_upper_bound"]) == {"seq": 40}
    constants = {each for each in subexpressions(main) if isinstance(each, ir.GenericConst)}
    assert [each.value.shape for each in constants].count((50, 32)) == 1


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-5), ("float16", 5e-3)])
def test_one_build_runs_any_batch_and_length(encoder, precision, tolerance):
    model, mod = encoder
    run = built(with_precision(mod, precision))
    for shape in (3, 40), (1, 1):
        ids, mask = (randn(*shape).abs() * 9).long(), (randn(*shape) > -1).long()
        with torch.no_grad():
            result = model(ids, mask, 0.5)
        expected = [each.numpy() for each in (result["logits"], *result["states"])]
        assert_same(run(ids, mask), expected, tolerance=tolerance)


def test_masked_attention_is_one_kernel_on_tensor_cores(encoder):
    found = launches(with_precision(encoder[1], "float16"))
    on_cores = [each.template for each in found if each.uses_tensor_cores]
    assert on_cores == ["contraction", "attention", "contraction"]


def test_a_saved_program_with_a_derived_size(tmp_path):
    model = Function(lambda x: x.view(-1, 2).sum(1))
    program = torch.export.export(model, (randn(8),), dynamic_shapes=({0: 2 * Dim("n")},))
    torch.export.save(program, tmp_path / "m.pt2")
    fixed = read_module(tmp_path / "m.pt2", shapes={"x": (12,)})
    assert signature(fixed) == {"x": ["12"]}
    for mod in import_model(program), fixed:
        assert_same(built(mod)(randn(12)), [model(randn(12)).numpy()])


def test_a_size_that_pytorch_took_for_more_than_one_gets_that_bound():
    mod = assert_matches(lambda x: x[-2:] * 2, (randn(5),), dynamic_shapes=({0: Dim.AUTO},))
    assert dict(mod["main"].attrs["tir_var_lower_bound"]) == {"x_dim0": 2}


def test_bfloat16_weights():
    layers = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()).bfloat16()
    model = Function(lambda x: layers(x.bfloat16()).float(), layers)
    assert_matches(model, (randn(4, 16),), tolerance=2e-2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.BatchNorm1d(3), r"changes 'running_mean' as it runs.*model\.eval\(\)"),
        (nn.Dropout(), r"aten\.native_dropout, because it draws random numbers; call model\.eval"),
        (Function(lambda x: x.lgamma()), r"aten\.lgamma, because fusetir has no rule"),
        (Function(lambda x: x[x > 0]), "depends on the values"),
        (Function(lambda x: x if x.sum() > 0 else -x), "torch.export cannot trace Function"),
        (Function(lambda x: object()), "returns a object"),
        (Function(lambda x, y: x), "missing a required argument: 'y'"),
    ],
)
def test_what_cannot_be_imported_is_named(model, message):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(UsageError, match=message):
        import_model(model, example_inputs=randn(4, 3))
    assert model.training and all(map(torch.equal, before.values(), model.state_dict().values()))


def test_wrong_arguments_are_explained():
    with pytest.raises(UsageError, match="pass example_inputs"):
        import_model(nn.ReLU())
    with pytest.raises(UsageError, match="a list is not a model"):
        import_model([])
    with pytest.raises(UsageError, match="dynamic_shapes does not fit Linear"):
        import_model(nn.Linear(3, 2), example_inputs=randn(4, 3), dynamic_shapes=({1: Dim("d")},))
