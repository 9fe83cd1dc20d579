"""Attention from PyTorch's call, from ONNX's op and from its spelling."""

import pytest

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
