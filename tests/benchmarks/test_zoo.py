"""The zoo's benchmark, on architectures that need no library but PyTorch."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")

from benchmarks.zoo import SMALL  # noqa: E402
from benchmarks.zoo.__main__ import main  # noqa: E402
from benchmarks.zoo.agreement import TOLERANCES, error_of  # noqa: E402
from benchmarks.zoo.seeding import example, responsive  # noqa: E402


def test_a_run_resumes_by_name_and_goes_on_past_a_refusal(monkeypatch, capsys):
    arguments = "unet2d crnn_ocr cbam_block --start crnn_ocr --through torchscript --oracle"
    monkeypatch.setattr("sys.argv", ["zoo", *arguments.split()])
    assert main() == 0
    assert capsys.readouterr().out.splitlines()[-2:] == ["torchscript: 1 agrees", "torchscript: 1 refused"]


@torch.no_grad()
def test_a_wrong_branch_shows():
    module, inputs = responsive(SMALL["esrgan"]), example(SMALL["esrgan"])
    right = module(*inputs)
    module.blocks[1].grow[2].weight.neg_()
    assert error_of(right, module, inputs) > TOLERANCES["float16"]
