import copy
import random
import tomllib
from pathlib import Path

import pytest

import convgen
from benchmarks.random_specs import random_spec
from convgen import SpecError
from convgen.base import limits
from convgen.compiler.driver import lower_model, spec_of
from convgen.frontends.source import read_source
from convgen.frontends.spec.build import build_spec
from convgen.program.target import PORTABLE
from tests.support import conv, layer
from tests.support import spec_of as spec

SPECS = Path(__file__).parents[2] / "specs"
CLEAN = """name = "net"
input = [1, 4, 8, 8]
dtype = "float16"

[[layers]]
op = "conv"
out_channels = 8
kernel_size = 3
padding = "same"
activation = "relu"
"""
X = [1, 4, 8, 8]


def graph_of(path):
    return spec_of(read_source(path)).graph


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.upper().replace("NET", "net").encode(),
        CLEAN.replace(" = ", "\t=  ").rstrip().encode(),
        ("# café ☕\n" + CLEAN).encode(),
    ],
    ids=["byte-order mark", "CRLF", "upper case", "spacing", "accents"],
)
def test_a_file_as_people_save_it_gives_the_clean_graph(tmp_path, content):
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "mon réseau.TOML").write_bytes(content)
    assert graph_of(tmp_path / "mon réseau.TOML") == graph_of(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (CLEAN.replace('"conv"', "conv").encode(), "not valid TOML.*line 6"),
        (CLEAN.replace("[[layers]]", "[layers]").encode(), "double brackets"),
        ((CLEAN + "bias = False").encode(), "lower case"),
        (b"", "layers"),
        (CLEAN.replace(" = ", " =\xa0").encode(), "retype the no-break space"),
        (CLEAN.replace('"conv"', "“conv”").encode(), "retype the left double quotation mark"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * (limits.SPEC_BYTES + 1), "limit"),
    ],
    ids=[
        "UTF-16",
        "no quotes",
        "single brackets",
        "Python",
        "empty",
        "odd space",
        "odd quotes",
        "deep",
        "huge",
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(SpecError, match=rf"bad\.toml.*{cause}"):
        graph_of(tmp_path / "bad.toml")


@pytest.mark.parametrize(
    ("stem", "name"),
    [("my net-v2", "my_net_v2"), ("réseau", "reseau"), ("3d", "net_3d"), ("class", "net_class")],
)
def test_the_default_name_is_the_stem_made_an_identifier(tmp_path, stem, name):
    (tmp_path / f"{stem}.toml").write_text(CLEAN.replace('name = "net"', ""))
    assert graph_of(tmp_path / f"{stem}.toml").name == name


BAD_SPECS = [
    (spec(X, conv(8, 3, name="c", strides=2)), "layer 'c': key 'strides'.*did you mean 'stride'"),
    (spec(X, layer("covn")), "key 'op'.*did you mean 'conv'"),
    (spec(X, layer("conv", kernel_size=3)), "layer '0': key 'out_channels': missing"),
    (spec(X, conv(0, 3)), "key 'out_channels'.*greater than or equal to 1"),
    (spec(X, conv(8, 2.5)), "key 'kernel_size'.*an integer"),
    (spec(X, conv(8, True)), "key 'kernel_size'"),
    (spec(X, conv(8, [3, 3, 3])), "key 'kernel_size': 3 values for 2"),
    (spec(X, conv(8, 9)), "more than the padded input"),
    (spec(X, conv(8, 3, padding=-1)), "key 'padding'.*causal"),
    (spec(X, conv(8, 3, padding="full")), "key 'padding'.*same"),
    (spec([1, 4, 8], conv(8, 3, padding=[1, 2])), r"write a pair as \[\[1, 2\]\]"),
    (spec(X, conv(8, 3, padding=8, padding_mode="reflect")), "7 at most"),
    (spec(X, conv(8, 3, groups=3)), "key 'groups'.*divides"),
    (spec(X, conv(8, 3, in_channels=3)), "key 'in_channels': the input has 4"),
    (spec(X, conv(8, 3, activation="rleu")), "did you mean 'relu'"),
    (spec(X, conv(8, 3, activation={"op": "leaky_relu", "slope": 0.1})), "negative_slope"),
    (spec(X, conv(8, 3, algorithm="winograd")), "layer '0': key 'algorithm'.*implicit_gemm"),
    (spec(X, conv(8, 3, algorithm="depthwise")), "depthwise cannot take this layer"),
    (spec(X, conv(8, 3, op="conv_transpose", output_padding=1)), "key 'output_padding'"),
    (spec(X, conv(8, 3, op="conv_transpose", padding_mode="zeros")), "key 'padding_mode': unknown"),
    (spec(X, layer("add", "input", "inptu")), "did you mean 'input'"),
    (spec(X, layer("relu", "1"), layer("relu")), "move it above"),
    (spec(X, layer("relu", "0")), "no result yet"),
    (spec(X, layer("add")), "key 'from'"),
    (spec(X, conv(8, 3), layer("add", "0", "input")), "do not broadcast"),
    (spec(X, layer("relu", name="a"), layer("relu", name="a")), "'a' is taken"),
    (spec(X, layer("relu", name="input")), "'input' is taken"),
    (spec(X, layer("reshape", shape=[7, -1])), "keep the number of elements"),
    (spec(X, layer("softmax", axis=0)), "is the batch"),
    (spec(X, layer("argmax", activation="relu")), "gives integers"),
    (spec([1, 4], conv(8, 1)), "spatial sizes"),
    (spec(X, layer("relu"), outputs=["nope"]), "key 'outputs'"),
    (spec(X, layer("relu"), dtype="int8"), "key 'dtype'.*bfloat16"),
    (spec(X, layer("relu"), layuot="x"), "did you mean 'layout'"),
    (spec(X, layer("relu"), inputs={"a": X}), "keep one"),
    (spec([1, 0, 8], layer("relu")), "key 'input'"),
    (spec(X), "key 'layers'"),
    (spec(X, layer("swish")), "did you mean 'silu'"),
    (spec(X, layer("relu", form="input")), "did you mean 'from'"),
    (spec(X, layer("elu", alfa=1)), "did you mean 'alpha'"),
    (spec(X, conv(8, 3, activation=["relu"])), "key 'activation': give a name"),
    (spec(X, conv(8, 3, outputs=["0"])), "key 'outputs'.*move it above"),
    (spec(X, layer("batch_norm", num_features=3)), "the input has 4"),
    (spec(X, layer("relu"), image={"mean": [123.7, 116.3, 103.5]}), "divide mean and std by 255"),
    *[
        (spec(X, layer("relu"), name=name), "key 'name'")
        for name in ("../up", "a b", "x;y", "0", "", "import", "a\n")
    ],
    (spec([1, 128, 2**15, 2**15], layer("relu")), "limits"),
    (spec(X, conv(8, 3, padding=2**20, stride=2**20)), "limit"),
    (spec([1, 2**15, 1], *[conv(2**15, 1)] * 5), "parameters; the limit"),
    (spec([1, 2**16, 1], conv(2**16, 1)), "limit"),
    (spec(X, conv(8, 1001, padding=500)), "limit"),
    (spec(X, conv(8, 3, op="conv_transpose", stride=1000)), "limit"),
    (spec(X, *[layer("relu")] * (limits.LAYERS + 1)), "10,000"),
]


@pytest.mark.parametrize(("tables", "message"), BAD_SPECS, ids=range(len(BAD_SPECS)))
def test_a_bad_spec_is_refused_with_its_cause(tables, message):
    with pytest.raises(SpecError, match=message):
        convgen.compile(tables, device="emulator")


@pytest.mark.parametrize(
    ("keys", "padding", "size"),
    [
        ({"padding": "same"}, (1, 2), 9),
        ({"padding": "same", "stride": 2}, (1, 2), 5),
        ({"padding": "causal", "dilation": 2}, (6, 0), 9),
        ({"padding": "causal", "stride": 3}, (1, 0), 3),
        ({"padding": "valid"}, (0, 0), 6),
        ({"padding": [[1, 2]]}, (1, 2), 9),
        ({"padding": "same", "stride": 3, "op": "conv_transpose"}, (0, 1), 27),
        ({"padding": "same", "stride": 6, "op": "conv_transpose"}, (0, -2), 54),
    ],
)
def test_forms_of_padding(keys, padding, size):
    node = build_spec(spec([1, 2, 9], conv(2, 4, **keys))).graph["0"]
    assert (node.op.window.padding, node.shape[2]) == ((padding,), size)


ODD_VALUES = [
    None,
    -1,
    0,
    1,
    3,
    2**40,
    1.5,
    float("nan"),
    True,
    "",
    "same",
    "input",
    [],
    [0],
    [[1]],
    [[1, 2], 3],
    {},
    {"op": 1},
]


def test_a_mangled_spec_fails_only_with_a_spec_error():
    seeds = [random_spec(seed, steps=3) for seed in range(30)]
    seeds.append(tomllib.loads((SPECS / "edges.toml").read_text()))
    dice, refused = random.Random(0), 0
    for _ in range(1500):
        tables = copy.deepcopy(dice.choice(seeds))
        table = dice.choice([tables, *tables["layers"]])
        key = dice.choice([*table, "from", "name", "activation", "axis"])
        if dice.random() < 0.1:
            table.pop(key, None)
        else:
            table[key] = dice.choice(ODD_VALUES)
        try:
            lower_model(read_source(tables), None, PORTABLE)
        except SpecError:
            refused += 1
    assert 1000 < refused < 1500
