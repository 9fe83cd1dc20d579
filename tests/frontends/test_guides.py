import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


def test_the_onnx_guide(cli):
    pytest.importorskip("onnx")
    from convgen.frontends.onnx.node import CONVERTERS

    names = {}
    exec(examples("onnx.md", "python"), names)
    assert names["y"] == pytest.approx(0.7310586)
    assert [cli(*line.split()[1:]).status for line in examples("onnx.md", "sh").splitlines()] == [0, 0]
    assert [op for op in CONVERTERS if f"`{op}`" not in (DOCS / "onnx.md").read_text()] == []


def test_the_pytorch_guide(capsys):
    pytest.importorskip("torch")
    from convgen.torch_backend import placements

    placements(clear=True)
    code = examples("pytorch.md", "python")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall("^# (.*)", code, re.MULTILINE)
