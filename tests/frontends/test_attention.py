"""Attention from PyTorch's call, from ONNX's op and from its spelling."""

import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import convgen
from tests.frontends.graphs import assert_close, random
from tests.frontends.test_torch_modules import Lambda, agrees, seeded

torch = pytest.importorskip("torch")
F, aten = torch.nn.functional, torch.ops.aten
sdpa = F.scaled_dot_product_attention

SEEN = torch.arange(30).reshape(6, 5) % 7 < torch.arange(6)[:, None]  # the first query sees nothing


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sdpa(x, x[:, :2, 1:], x[:, 2:, :5, :3], is_causal=True, enable_gqa=True, scale=0.3),
        lambda x: sdpa(x, x[:, :1, 1:], x[:, :, 1:], SEEN),
        lambda x: sdpa(x, x, x, x[:, :1, :1, :6] > 0),
        lambda x: sdpa(*[x.flatten(0, 1)] * 3, torch.arange(6.0).expand(6, 6)).reshape(x.shape),
        lambda x: aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, attn_mask=x[..., :6])[0],
    ],
)
def test_pytorchs_call_is_one_layer_and_leaves_the_batch_free(function):
    imported = agrees(Lambda(function), (2, 4, 6, 8), batch=3)
    assert [table["op"] for table in imported.tables["layers"]].count("attention") == 1
    assert "sizes" not in imported.tables


@pytest.mark.slow
def test_a_matrix_alone_and_a_batch_that_is_the_heads():
    agrees(Lambda(lambda x: sdpa(x, x, x)), (6, 8))
    agrees(Lambda(lambda x: sdpa(x, x[:2], x[2:], enable_gqa=True)), (4, 6, 8))


def scores(x):
    return (x @ x[:, :, 1:].mT * 0.3).masked_fill(~SEEN, -torch.inf)


@pytest.mark.parametrize(
    "shares",
    [
        lambda x: aten._safe_softmax(scores(x), -1),
        pytest.param(lambda x: scores(x).softmax(-1).nan_to_num(), marks=pytest.mark.slow),
        pytest.param(lambda x: scores(x).softmax(-1).masked_fill(~SEEN, 0), marks=pytest.mark.slow),
    ],
)
def test_a_spelling_that_zeroes_masked_rows_stores_no_scores(shares):
    module, x = Lambda(lambda x: shares(x) @ x[:, :, 1:]), torch.tensor(random(2, 4, 6, 8))
    net = convgen.compile(module, input=x.shape, device="emulator")
    assert [group["family"] for group in net.explain()["groups"]] == ["plain_attention"]
    assert_close([net(x).numpy()], [module(x).numpy()])


def test_onnxs_softcap_comes_before_the_mask(tmp_path):
    node = helper.make_node("Attention", ["x", "x", "x"], ["y"], softcap=0.7, is_causal=1)
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 4, 6, 8]) for name in "xy")
    model = helper.make_model(
        helper.make_graph([node], "g", [x], [y]), opset_imports=[helper.make_opsetid("", 23)]
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    net, x = convgen.compile(path, device="emulator"), random(2, 4, 6, 8)
    assert [group["family"] for group in net.explain()["groups"]] == ["plain_attention"]
    assert_close([net(x)], ReferenceEvaluator(model).run(None, {"x": x}))


class Spelled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)
        self.bias = torch.nn.Parameter(torch.zeros(2, 6, 6))

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(len(x), 6, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        scores = (q @ k.transpose(-2, -1) * 0.35 + self.bias).masked_fill(
            torch.ones(6, 6).triu(1) > 0, -torch.inf
        )
        return self.out((F.dropout(scores.softmax(-1), training=False) @ v).transpose(1, 2).flatten(2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("through_onnx", [False, True])
def test_its_spelling_runs_as_attention_with_no_copies(through_onnx, tmp_path):
    module, x, path = seeded(Spelled()), torch.tensor(random(2, 6, 16)), tmp_path / "model.onnx"
    if through_onnx:
        torch.onnx.export(module, (x,), path, dynamo=False)
    source = path if through_onnx else module
    net = convgen.compile(source, input=x.shape, device="emulator")
    assert [group["family"] for group in net.explain()["groups"]][1:-1] == ["plain_attention"]
    assert_close([net(x).numpy()], [module(x).detach().numpy()])
