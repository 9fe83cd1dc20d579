import numpy as np
import pytest

from convgen import oracle
from convgen.explain.receptive_field import receptive_fields
from convgen.frontends.spec.build import build_spec
from tests.support import conv, layer, spec_of

LENGTH = 96


def up(kernel, **keys):
    return conv(1, kernel, op="conv_transpose", **keys)


NETS = {
    "strides": [conv(1, 7, stride=2, padding=3), conv(1, 3, stride=2), conv(1, 2)],
    "dilation": [
        conv(1, 2, dilation=4, padding="causal"),
        conv(1, 3, dilation=3, stride=2, padding=[[1, 4]]),
    ],
    "pooling": [conv(1, 3), layer("max_pool", kernel_size=3, stride=2), layer("avg_pool", kernel_size=2)],
    "branches": [
        conv(1, 4, padding="causal"),
        conv(1, 3, padding=[[0, 4]], dilation=2, **{"from": "input"}),
        layer("add", "0", "1"),
        layer("concat", "2", "input"),
        conv(1, 3, stride=3),
    ],
    "transposed": [conv(1, 3, stride=4), up(4, stride=2, padding=1), up(3, stride=2), conv(1, 3)],
    "dilated transposed": [conv(1, 3, stride=3), up(3, stride=3, dilation=2)],
    "nearest": [conv(1, 3, stride=2), layer("upsample", scale_factor=2), conv(1, 3, padding=1)],
    "linear": [conv(1, 3, stride=2), layer("upsample", scale_factor=2, mode="linear"), conv(1, 2)],
    "views": [layer("pad", padding=[[2, 0]]), layer("slice", axis=2, start=1, step=2), conv(1, 3)],
}


@pytest.mark.parametrize("layers", NETS.values(), ids=NETS)
def test_fields_match_the_inputs_that_really_change_an_output(layers):
    graph = build_spec(spec_of([1, 1, LENGTH], *layers, dtype="float32")).graph
    weights = {
        key: np.full(w.shape, float(key.endswith("weight"))) for key, w in graph.stored_weights.items()
    }
    ((name, responses),) = oracle.evaluate(graph, {"input": np.eye(LENGTH)[:, None]}, weights).items()
    field = receptive_fields(graph)[name]
    (size,), (jump,), (offset,) = field.size, field.jump, field.offset

    # Away from the edges, and a whole number of periods from the first output.
    period = round(12 / jump)
    seen = [np.flatnonzero(responses[:, 0, cell]) for cell in range(2 * period, 4 * period + 1)]
    assert max(cells[-1] - cells[0] + 1 for cells in seen) == size
    assert seen[period][0] - seen[0][0] == period * jump
    assert (seen[0][0] + seen[0][-1]) / 2 == offset + 2 * period * jump


def test_axes_differ_and_a_global_layer_sees_everything():
    layers = [conv(2, [3, 5], stride=[1, 2]), layer("global_avg_pool"), layer("mul", "0", "1")]
    fields = receptive_fields(build_spec(spec_of([1, 1, 20, 30], *layers)).graph)
    assert (fields["0"].size, fields["0"].jump, fields["0"].offset) == ((3, 5), (1, 2), (1, 2))
    assert fields["1"].size == fields["2"].size == (20, 30)
