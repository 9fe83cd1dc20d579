"""Every family. The lowest estimate takes a task, and the earlier of two that tie."""

from typing import Any

from convgen.kernels.conv.banded import Banded
from convgen.kernels.conv.depthwise import Depthwise
from convgen.kernels.conv.depthwise_1d import Depthwise1d
from convgen.kernels.conv.depthwise_transposed import DepthwiseTransposed
from convgen.kernels.conv.direct import Direct
from convgen.kernels.conv.grouped.family import Grouped
from convgen.kernels.conv.narrow.family import Narrow
from convgen.kernels.conv.separable.family import Separable
from convgen.kernels.conv.stem.family import Stem
from convgen.kernels.core.family import Family
from convgen.kernels.gemm.attention.family import FusedAttention, PlainAttention
from convgen.kernels.gemm.im2col import Im2col
from convgen.kernels.gemm.implicit_gemm.family import ImplicitGemm
from convgen.kernels.gemm.matmul import PlainMatmul, TensorCoreMatmul
from convgen.kernels.gemm.pointwise_pair import PointwisePair
from convgen.kernels.gemm.wgmma.family import Wgmma
from convgen.kernels.gradients.bias import BiasGrad
from convgen.kernels.gradients.depthwise import DepthwiseWeightGrad
from convgen.kernels.gradients.depthwise_1d import Depthwise1dWeightGrad
from convgen.kernels.gradients.gemm import GemmWeightGrad
from convgen.kernels.gradients.patch import PatchWeightGrad
from convgen.kernels.gradients.plain import PlainWeightGrad
from convgen.kernels.gradients.wgmma import WgmmaWeightGrad
from convgen.kernels.ops.cellwise import Counting, Padding, Pooling, Unpooling
from convgen.kernels.ops.detection import Decoding, Suppression
from convgen.kernels.ops.elementwise import Doubles, Integers, Map
from convgen.kernels.ops.indexing import Gathering, OneHotting, PoolIndexing, Scattering
from convgen.kernels.ops.reduce import Reduce
from convgen.kernels.ops.repeat import Repeating
from convgen.kernels.ops.resampling import AdaptivePooling, GridSampling, Upsampling
from convgen.kernels.ops.scan import Scan
from convgen.kernels.ops.sliding import Correlating, Unfolding
from convgen.kernels.ops.sorting import Sorting
from convgen.kernels.ops.transpose import TiledTranspose

FAMILIES: tuple[Family[Any, Any], ...] = (
    # Convolutions, from the most special to the most general.
    Depthwise1d(),
    Depthwise(),
    DepthwiseTransposed(),
    Banded(),
    Grouped(),
    Stem(),
    Narrow(),
    Wgmma(),
    ImplicitGemm(),
    Direct(),
    Im2col(),
    Separable(),
    PointwisePair(),
    # Gradients.
    Depthwise1dWeightGrad(),
    DepthwiseWeightGrad(),
    PatchWeightGrad(),
    WgmmaWeightGrad(),
    GemmWeightGrad(),
    PlainWeightGrad(),
    BiasGrad(),
    # Everything else.
    TiledTranspose(),
    Map(),
    Integers(),
    Doubles(),
    Reduce(),
    Pooling(),
    Unpooling(),
    Upsampling(),
    AdaptivePooling(),
    GridSampling(),
    Padding(),
    Repeating(),
    Unfolding(),
    Correlating(),
    Counting(),
    Scan(),
    Sorting(),
    Gathering(),
    Scattering(),
    OneHotting(),
    PoolIndexing(),
    Decoding(),
    Suppression(),
    TensorCoreMatmul(),
    PlainMatmul(),
    FusedAttention(),
    PlainAttention(),
)
