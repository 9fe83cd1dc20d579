"""Modules whose Python code decides on a buffer's number."""

import pytest

import convgen

torch = pytest.importorskip("torch")


class Padding(torch.nn.Module):
    """As the layers of audio codecs, which pad up to a whole frame."""

    def __init__(self, counts=False):
        super().__init__()
        self.register_buffer("frame", torch.tensor(4), persistent=False)
        self.counts = counts

    def forward(self, x):
        if self.counts:
            self.frame += 1
        lacking = torch.ceil(x.shape[-1] / self.frame).long() * self.frame - x.shape[-1]
        return torch.nn.functional.pad(x, (0, lacking), "reflect") if lacking > 0 else -x


def test_the_net_follows_the_number(capfd):
    module, x = torch.nn.Sequential(Padding()), torch.randn(3, 2, 10)
    net = convgen.compile(module, input=(1, 2, 10), device="emulator")
    assert not net.program.fixed_batch
    assert capfd.readouterr().err == ""
    for frame in (4, 5):
        module[0].frame.fill_(frame)
        torch.testing.assert_close(net(x), module(x))


def test_a_number_that_a_call_changes_is_refused():
    module = Padding(counts=True)
    with pytest.raises(convgen.SpecError, match="it changes 'frame'"):
        convgen.compile(module, input=(1, 2, 10), device="emulator")
    assert module.frame == 4
