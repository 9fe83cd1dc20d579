"""Small layers that between them reach every kernel family and each of its variants.

Their layers are fused wherever a family can, since the estimate would keep many so small apart.
"""

from dataclasses import replace
from typing import Any

from benchmarks.sample import (
    Sample,
    added,
    attention,
    conv,
    dequantize,
    filtered_by_itself,
    in_eight_bits,
    projected,
    quantize,
    weight_gradient,
)

GATED: list[dict[str, Any]] = [
    {"op": "matmul", "from": ["input", "input"], "activation": {"expr": "x / 20"}},
    {"op": "softmax", "name": "shares", "axis": -1},
    {
        "op": "elementwise",
        "name": "gated",
        "from": {"x": "shares", "m": "input"},
        "expr": "where(m > 0, x, 0)",
    },
    {"op": "matmul", "from": ["gated", "input"]},
]
SLID: dict[str, Any] = {"kernel_size": 3, "stride": 2, "padding": 1}
FLOAT8 = "float8_e4m3fn"
SQUARED = [{"op": "transpose", "dim0": 1, "dim1": 2}, {"op": "matmul", "from": ["input", "0"]}]
RESIDUAL = {"op": "add", "from": ["0", "input"], "activation": "relu"}
EXPANDED = [conv("auto", 128, 1, activation="relu6"), conv("auto", 128, 3, groups=128, padding=1)]
GATE = {"op": "mul", "from": ["1", "2"]}
SHORTCUT = {"op": "add", "from": ["2", "input"]}
DEPTHWISE = conv("depthwise", 32, 3, padding=1, groups=32)
EXCITATION = [{"op": "global_avg_pool"}, conv("auto", 8, 1, activation="silu"), conv("auto", 32, 1)]
DOUBLING: dict[str, Any] = {"op": "conv_transpose", "stride": 2, "padding": 1, "output_padding": 1}
INDICES = {"op": "elementwise", "expr": "x * 4", "dtype": "int32"}

SAMPLES = [
    Sample("direct", [2, 5, 9, 7], [conv("direct", 6, 3, padding=1, activation="relu")]),
    Sample("matmul", [2, 70, 136], SQUARED, layout="channels_first"),
    Sample("matmul_turned", [2, 72, 136], SQUARED, "tfloat32"),
    Sample("matmul_plain", [2, 70, 40], SQUARED, "float32"),
    Sample("attention", [2, 2, 150, 40], [attention(is_causal=True)], layout="channels_first"),
    Sample("attention_split", [1, 630, 32], [attention()], "bfloat16", "channels_first"),
    Sample("attention_deep", [1, 70, 512], [attention(scale=0.002)], layout="channels_first"),
    Sample("attention_masked", [2, 72, 72], [attention("input", scale=0.02)], "tfloat32"),
    Sample("attention_gated", [2, 72, 72], GATED, layout="channels_first"),
    Sample("attention_plain", [2, 50, 24], [attention()], "float32", "channels_first"),
    Sample("im2col", [2, 8, 9, 7], [conv("im2col", 24, 3, padding=1, activation="relu")]),
    Sample("gemm_float16", [2, 64, 12, 12], [conv("implicit_gemm", 64, 3, padding=1, activation="relu")]),
    Sample("gemm_wide_tile", [3, 64, 48, 48], [conv("implicit_gemm", 256, 3, padding=1)]),
    Sample("gemm_bfloat16", [2, 40, 12, 12], [conv("implicit_gemm", 72, 3, stride=2)], "bfloat16"),
    Sample("gemm_tfloat32", [2, 32, 5, 6, 7], [conv("implicit_gemm", 32, 3, padding=1)], "tfloat32"),
    Sample("gemm_float32", [2, 32, 12, 12], [conv("implicit_gemm", 64, 3, padding=1)], "float32"),
    Sample("gemm_one_step", [2, 24, 12, 12], [conv("implicit_gemm", 144, 1)]),
    Sample("gemm_split", [1, 512, 4, 4], [conv("implicit_gemm", 64, 3, padding=1)]),
    Sample("gemm_unaligned", [2, 21, 90], [conv("implicit_gemm", 35, 9, padding=4, padding_mode="reflect")]),
    Sample("gemm_phases", [2, 64, 9, 9], [conv("implicit_gemm", 64, 3, op="conv_transpose", stride=2)]),
    Sample("gemm_merged", [2, 64, 9, 9], [conv("implicit_gemm", 32, 2, op="conv_transpose", stride=2)]),
    Sample(
        "gemm_pooled",
        [2, 160, 12, 12],
        [
            {"op": "batch_norm", "activation": "relu"},
            conv("implicit_gemm", 64, 1),
            {"op": "avg_pool", "kernel_size": 2},
        ],
    ),
    Sample(
        "gemm_shortcut",
        [2, 64, 14, 14],
        [
            conv("implicit_gemm", 64, 3, stride=2, padding=1),
            conv("implicit_gemm", 64, 1, stride=2, **{"from": "input"}),
            {"op": "add", "from": ["0", "1"]},
            {"op": "group_norm", "num_groups": 8},
        ],
    ),
    Sample("gemm_dilated", [2, 32, 20, 20], [conv("implicit_gemm", 32, 3, padding=12, dilation=12)]),
    Sample("stem_7x7", [2, 3, 24, 32], [conv("stem", 64, 7, stride=2, padding=3, activation="relu")]),
    Sample("stem_phases", [2, 3, 10, 24], [conv("stem", 48, 3, padding=1)], "bfloat16", "channels_first"),
    Sample("stem_tfloat32", [2, 2, 4, 6, 12], [conv("stem", 16, 3, padding=1)], "tfloat32"),
    Sample("stem_unaligned", [2, 3, 11, 35], [conv("stem", 35, 5, padding=2, padding_mode="reflect")]),
    Sample("stem_product", [2, 3, 32, 48], [conv("stem", 64, 16, stride=16)]),
    Sample(
        "stem_pooled",
        [2, 3, 24, 40],
        [
            {"op": "batch_norm"},
            conv("stem", 64, 7, stride=2, padding=3, activation="relu"),
            {"op": "max_pool", "kernel_size": 3, "stride": 2, "padding": 1},
        ],
    ),
    Sample(
        "stem_moments",
        [2, 1, 3, 6, 20],
        [conv("stem", 32, 3, padding=1), {"op": "group_norm", "num_groups": 8}],
    ),
    Sample("grouped_4", [2, 64, 9, 19], [conv("grouped", 64, 3, padding=1, groups=16, activation="relu")]),
    Sample("grouped_24", [2, 96, 9, 14], [conv("grouped", 96, 3, stride=2, padding=1, groups=4)], "bfloat16"),
    Sample("grouped_tfloat32", [2, 32, 6, 9], [conv("grouped", 32, 3, padding=1, groups=4)], "tfloat32"),
    Sample("grouped_folded", [8, 64, 6, 13], [conv("grouped", 64, 7, padding=3, groups=64)]),
    Sample("grouped_phases", [2, 64, 7, 9], [conv("grouped", 64, 3, groups=8, **DOUBLING)]),
    Sample("grouped_unaligned", [2, 15, 6, 9], [conv("grouped", 15, 3, padding=1, groups=3)]),
    Sample(
        "depthwise_3x3", [2, 72, 20, 19], [conv("depthwise", 72, 3, padding=1, groups=72, activation="relu")]
    ),
    Sample("depthwise_strided", [2, 32, 17, 18], [conv("depthwise", 32, 5, stride=2, groups=32)], "bfloat16"),
    Sample(
        "depthwise_transposed", [2, 24, 7, 9], [conv("depthwise_transposed", 24, 3, groups=24, **DOUBLING)]
    ),
    Sample("depthwise_7x7", [2, 24, 14, 14], [conv("depthwise", 24, 7, padding=3, groups=24)], "float32"),
    Sample("depthwise_unaligned", [2, 21, 13, 12], [conv("depthwise", 21, 3, dilation=2, groups=21)]),
    Sample("causal_last", [2, 64, 50], [conv("depthwise_1d", 64, 4, padding="causal", groups=64)]),
    Sample(
        "causal_first",
        [2, 12, 96],
        [conv("depthwise_1d", 12, 4, padding="causal", groups=12, activation="silu")],
        layout="channels_first",
    ),
    Sample(
        "banded_31x31", [2, 16, 20, 28], [conv("banded", 16, 31, padding=15, groups=16, activation="relu")]
    ),
    Sample("banded_tiled", [1, 6, 24, 90], [conv("banded", 6, 9, padding=4, groups=6)], "bfloat16"),
    Sample(
        "separable",
        [2, 48, 14, 14],
        [conv("auto", 48, 3, groups=48, activation="relu6"), conv("auto", 24, 1)],
    ),
    Sample(
        "separable_unaligned", [2, 21, 9, 12], [conv("auto", 21, 3, stride=2, groups=21), conv("auto", 12, 1)]
    ),
    Sample("separable_bottleneck", [2, 32, 14, 14], [*EXPANDED, conv("auto", 32, 1), SHORTCUT]),
    Sample("separable_expansion", [2, 32, 14, 14], EXPANDED, "bfloat16"),
    Sample("separable_mean", [2, 32, 14, 14], [*EXPANDED, {"op": "global_avg_pool"}, GATE]),
    Sample("pair_resident", [2, 32, 9, 11], [conv("auto", 64, 1, activation="gelu"), conv("auto", 32, 1)]),
    Sample(
        "pair_streamed",
        [2, 64, 12, 12],
        [conv("auto", 448, 1, activation="relu"), conv("auto", 64, 1)],
    ),
    Sample("elementwise", [2, 16, 9, 7], [{"op": "batch_norm", "activation": "silu"}]),
    Sample("elementwise_flat", [3, 5, 7, 7], [{"op": "batch_norm"}], layout="channels_first"),
    Sample(
        "expression",
        [2, 16, 9, 7],
        [{"op": "elementwise", "expr": "where(x > 0.5, sin(x) ** 2, x * sigmoid(x))"}],
    ),
    Sample(
        "cast_uint8",
        [2, 3, 9, 16],
        [{"op": "cast", "dtype": "uint8"}, {"op": "elementwise", "expr": "(x / 255 - 0.45) / 0.22"}],
    ),
    Sample(
        "integers",
        [2, 5, 7],
        [{"op": "cast", "dtype": "int32"}, {"op": "elementwise", "expr": "x * x - 3 * x", "dtype": "int64"}],
    ),
    Sample(
        "doubles",
        [2, 5, 70],
        [
            {"op": "cumsum", "axis": 2, "dtype": "float64"},
            {"op": "elementwise", "expr": "(x + 1e8) % 3 + exp(-abs(x))"},
        ],
    ),
    Sample("pixel_shuffle", [2, 32, 5, 6], [{"op": "pixel_shuffle", "upscale_factor": 2}]),
    Sample("transpose", [2, 72, 88], [{"op": "transpose", "dim0": 1, "dim1": 2}]),
    Sample("max_pool", [2, 16, 9, 8], [{"op": "max_pool", "kernel_size": 3, "stride": 2, "padding": 1}]),
    Sample("avg_pool", [2, 3, 9, 8], [{"op": "avg_pool", "kernel_size": 2, "ceil_mode": True}], "float32"),
    Sample(
        "unpool", [2, 8, 7, 9], [{"op": "max_pool", "kernel_size": 2}, {"op": "max_unpool", "indices": "0"}]
    ),
    Sample("upsample", [2, 8, 5, 6], [{"op": "upsample", "mode": "bilinear", "scale_factor": 1.5}]),
    Sample("nearest", [2, 8, 5, 6], [{"op": "upsample", "size": [7, 9]}]),
    Sample("antialias", [2, 8, 11, 9], [{"op": "upsample", "mode": "cubic", "size": 4, "antialias": True}]),
    Sample("adaptive_pool", [2, 8, 7, 9], [{"op": "adaptive_avg_pool", "output_size": [3, 4]}]),
    Sample("grid_sample", [2, 8, 5, 2], [{"op": "grid_sample", "from": ["input", "input"]}]),
    Sample("pad", [2, 3, 5, 6], [{"op": "pad", "padding": 1, "mode": "reflect"}], layout="channels_first"),
    Sample(
        "arange", [2, 9], [{"op": "arange", "start": -3, "stop": 6}, {"op": "add", "from": ["input", "0"]}]
    ),
    Sample("reduce_warp", [2, 96, 5, 5], [{"op": "layer_norm", "axis": 1}], "bfloat16"),
    Sample("reduce_block", [2, 3000], [{"op": "softmax"}, {"op": "argmax"}], "float32"),
    Sample("reduce_side_by_side", [2, 64, 7, 7], [{"op": "global_avg_pool"}]),
    Sample("reduce_parts", [1, 64, 36, 36], [{"op": "group_norm", "num_groups": 8}]),
    Sample("reduce_integers", [2, 700], [INDICES, {"op": "sum", "axis": 1, "dtype": "int64"}]),
    Sample("scan_along", [2, 2500], [{"op": "cumsum", "axis": 1}], "float32"),
    Sample("scan_across", [2, 16, 9], [{"op": "cumsum", "axis": 2}]),
    Sample("sort", [2, 5, 40], [{"op": "sort"}]),
    Sample("topk_merged", [1, 2500], [{"op": "topk", "k": 10}]),
    Sample("embedding", [2, 9], [INDICES, {"op": "embedding", "num_embeddings": 6, "embedding_dim": 24}]),
    Sample(
        "scatter", [2, 8, 9], [INDICES, {"op": "scatter", "from": ["input", "input", "0"], "reduce": "add"}]
    ),
    Sample("roll", [2, 8, 5, 6], [{"op": "roll", "shifts": [2, -1], "axis": [2, 3]}]),
    Sample("repeat", [2, 8, 3, 4], [{"op": "repeat_interleave", "repeats": 2, "axis": [1, 3]}]),
    Sample(
        "columns", [2, 8, 5, 6], [{"op": "unfold", **SLID}, {"op": "fold", "output_size": [5, 6], **SLID}]
    ),
    Sample(
        "deform_conv",
        [2, 16, 5, 6],
        [conv("auto", 18, **SLID), {"op": "deform_conv", "from": ["input", "0"], "out_channels": 8, **SLID}],
    ),
    Sample(
        "correlation", [2, 8, 6, 6], filtered_by_itself("dynamic_conv", [8, 1, 6, 6], groups=8, padding=2)
    ),
    Sample("dynamic_conv", [2, 8, 6, 12], filtered_by_itself("dynamic_conv", [8, 8, 3, 3])),
    Sample(
        "dynamic_conv_transpose",
        [2, 8, 6, 12],
        filtered_by_itself("dynamic_conv_transpose", [8, 8, 3, 3], stride=2),
    ),
    Sample("one_hot", [2, 9], [INDICES, {"op": "one_hot", "num_classes": 8}]),
    Sample("pool_indices", [2, 8, 7, 9], [{"op": "max_pool_indices", "kernel_size": 3, "padding": 1}]),
    Sample(
        "nms_indices",
        [2, 50, 4],
        [
            {"op": "transpose", "dim0": 1, "dim1": 2},
            {"op": "nms_indices", "from": ["input", "0"], "max_boxes": 9},
        ],
    ),
    Sample(
        "detection",
        [2, 18, 7, 7],
        [{"op": "yolo_decode", "boxes_per_cell": 3, "classes": 3}, {"op": "nms", "max_boxes": 12}],
    ),
    Sample("wgmma_one_tile", [1, 64, 8, 8], [conv("wgmma", 32, 1)], arch="sm_90"),
    Sample(
        "wgmma_im2col", [1, 64, 7, 9], [conv("wgmma", 32, [2, 3], padding=[[1, 0], [0, 2]])], arch="sm_90"
    ),
    Sample("wgmma_ping_pong", [6, 64, 20, 20], [conv("wgmma", 64, 3, padding=1), RESIDUAL], arch="sm_90"),
    Sample("wgmma_halves", [4, 32, 46, 46], [conv("wgmma", 32, 3, padding=1), RESIDUAL], arch="sm_90"),
    Sample("wgmma_1d", [3, 96, 700], [conv("wgmma", 96, 3, stride=2, dilation=9)], "bfloat16", arch="sm_90"),
    Sample(
        "wgmma_3d",
        [16, 32, 6, 9, 10],
        [conv("wgmma", 32, [2, 1, 3], padding="same"), RESIDUAL],
        "tfloat32",
        arch="sm_90",
    ),
    Sample(
        "wgmma_phases",
        [3, 64, 9, 9],
        [conv("wgmma", 64, 3, op="conv_transpose", stride=2, padding=1, output_padding=1)],
        arch="sm_90",
    ),
    Sample("wgmma_split", [1, 512, 7, 7], [conv("wgmma", 64, 3, padding=1)], arch="sm_90"),
    Sample("wgmma_skipping", [2, 64, 20, 16], [conv("wgmma", 32, 3, padding=9, dilation=9)], arch="sm_90"),
    Sample(
        "wgmma_mean",
        [4, 64, 14, 14],
        [conv("wgmma", 64, 1, activation="relu"), {"op": "global_avg_pool"}],
        arch="sm_90",
    ),
    Sample(
        "wgmma_prologue",
        [4, 160, 14, 14],
        [{"op": "batch_norm", "activation": "relu"}, conv("wgmma", 128, 1)],
        arch="sm_90",
    ),
    Sample(
        "wgmma_shortcut",
        [3, 64, 14, 14],
        [
            conv("wgmma", 128, 3, stride=2, padding=1),
            conv("wgmma", 128, 1, stride=2, **{"from": "input"}),
            {"op": "add", "from": ["0", "1"]},
        ],
        arch="sm_90",
    ),
    Sample("narrow_2d", [4, 64, 20, 20], [conv("narrow", 64, 3, padding=1), RESIDUAL]),
    Sample("narrow_1d", [2, 32, 1500], [conv("narrow", 32, 11, padding=25, dilation=5)], "bfloat16"),
    Sample("narrow_3d", [1, 24, 5, 12, 17], [conv("narrow", 21, 3, padding=1)]),
    Sample(
        "depthwise_moments",
        [2, 32, 20, 19],
        [DEPTHWISE, {"op": "group_norm", "num_groups": 4, "activation": "silu"}, DEPTHWISE],
    ),
    Sample("depthwise_norm", [2, 32, 20, 19], [DEPTHWISE, {"op": "layer_norm", "axis": 1}]),
    Sample("depthwise_excited", [2, 32, 20, 19], [conv("auto", 32, 3, groups=32), *EXCITATION]),
    Sample("reduce_excited", [2, 32, 20, 19], EXCITATION, "bfloat16"),
    Sample("narrow_streamed", [2, 136, 16, 16], [conv("narrow", 136, 3, padding=1), RESIDUAL], arch="sm_90"),
    Sample("narrow_tall", [2, 136, 20, 20], [conv("narrow", 136, 3, padding=1), RESIDUAL], arch="sm_90"),
    Sample("narrow_shared", [33, 192, 5, 5], [conv("narrow", 16, 2)], arch="sm_90"),
    Sample(
        "narrow_pair",
        [2, 32, 700],
        [
            {"op": "leaky_relu"},
            conv("narrow", 32, 3, padding=3, dilation=3),
            conv("narrow", 32, 3, padding=1),
        ],
    ),
    Sample(
        "narrow_between_norms",
        [2, 104, 12, 17],
        [
            {"op": "batch_norm", "activation": "relu"},
            conv("narrow", 128, 3),
            {"op": "group_norm", "num_groups": 4},
        ],
        arch="sm_90",
    ),
    Sample("gemm_int8", [2, 64, 12, 12], in_eight_bits(conv("implicit_gemm", 64, 3, padding=1))),
    Sample(
        "gemm_uint8", [2, 32, 12, 12], in_eight_bits(conv("implicit_gemm", 48, 3, padding=1), dtype="uint8")
    ),
    Sample(
        "gemm_float8", [2, 64, 9, 9], in_eight_bits(conv("implicit_gemm", 64, 3), dtype=FLOAT8), arch="sm_90"
    ),
    Sample("gemm_int8_shortcut", [2, 64, 14, 14], projected("implicit_gemm")),
    Sample("wgmma_int8", [1, 512, 7, 7], in_eight_bits(conv("wgmma", 64, 3, padding=1)), arch="sm_90"),
    Sample("wgmma_float8", [4, 160, 12, 12], in_eight_bits(conv("wgmma", 64, 3), dtype=FLOAT8), arch="sm_90"),
    Sample("wgmma_int8_shortcut", [3, 64, 14, 14], projected("wgmma"), arch="sm_90"),
    Sample(
        "wgmma_int8_sequel",
        [4, 128, 14, 14],
        [
            *in_eight_bits(conv("wgmma", 64, 3, padding=1)),
            *in_eight_bits(conv("wgmma", 128, 1), "y", "z"),
            *added("z", "x"),
        ],
        arch="sm_90",
    ),
    Sample(
        "stem_int8",
        [2, 3, 24, 40],
        [
            *in_eight_bits(conv("stem", 64, 7, stride=2, padding=3)),
            dequantize("y", "real"),
            {"op": "max_pool", "kernel_size": 3, "stride": 2, "padding": 1},
            quantize("pooled", weights="y"),
        ],
    ),
    Sample(
        "pair_int8",
        [2, 96, 9, 11],
        [
            *in_eight_bits(conv("auto", 96, 1)),
            *added("y", "x"),
            *in_eight_bits(conv("auto", 32, 1), "sum", "z"),
        ],
    ),
    Sample("depthwise_int8", [2, 32, 20, 19], in_eight_bits(DEPTHWISE)),
    Sample(
        "causal_uint8",
        [2, 64, 50],
        in_eight_bits(conv("depthwise_1d", 64, 4, padding="causal", groups=64), dtype="uint8"),
    ),
    Sample("wgrad_plain", [2, 5, 9, 7], weight_gradient("plain", 6, 3, padding=1)),
    Sample("wgrad_gemm", [3, 64, 11, 9], weight_gradient("gemm", 24, 3, padding=1)),
    Sample("wgrad_gemm_tfloat32", [3, 64, 90], weight_gradient("gemm", 32, 3, groups=2), "tfloat32"),
    Sample("wgrad_wgmma", [3, 64, 12, 17], weight_gradient("wgmma", 64, 2, padding=1), arch="sm_90"),
    Sample("wgrad_wgmma_halves", [3, 32, 300], weight_gradient("wgmma", 24, 3, stride=2), arch="sm_90"),
    Sample("wgrad_patch", [3, 32, 19, 17], weight_gradient("patch", 32, 3, padding=1, groups=8)),
    Sample("wgrad_patch_stem", [3, 3, 39, 37], weight_gradient("patch", 16, 5, padding=2, stride=2)),
    Sample("wgrad_depthwise", [3, 32, 19, 17], weight_gradient("depthwise", 32, 3, padding=1, groups=32)),
    Sample(
        "wgrad_depthwise_1d",
        [3, 6, 800],
        weight_gradient("depthwise_1d", 6, 4, padding="causal", groups=6),
        layout="channels_first",
    ),
    Sample("bias_grad", [9, 24, 19, 17], [{"op": "conv_bias_grad"}]),
]

# Named sizes change a kernel's parameters and its index arithmetic, but none of its barriers.
_ALSO_NAMED = (
    *("wgrad_gemm", "wgrad_wgmma", "wgrad_patch", "wgrad_depthwise"),
    *("depthwise_moments", "depthwise_norm", "depthwise_excited"),
    *("direct", "im2col", "gemm_float16", "gemm_split", "gemm_unaligned", "gemm_phases", "gemm_merged"),
    *("wgmma_im2col", "wgmma_1d", "wgmma_3d", "wgmma_phases", "wgmma_split", "narrow_2d", "narrow_3d"),
    *("narrow_streamed", "narrow_tall", "narrow_pair"),
    *("stem_7x7", "grouped_4", "depthwise_3x3", "causal_last", "banded_tiled", "separable"),
    *("separable_bottleneck", "pair_resident"),
    *("gemm_int8", "wgmma_int8", "stem_int8", "depthwise_int8"),
)
_NAMED = [replace(s, name=f"{s.name}_named", named=True) for s in SAMPLES if s.name in _ALSO_NAMED]
EVERY_SAMPLE = SAMPLES + _NAMED
