"""Every family, in the order in which `auto` asks them."""

from typing import Any

from convgen.kernels.banded import Banded
from convgen.kernels.cellwise import Padding, Pooling, Unpooling, Upsampling
from convgen.kernels.depthwise import Depthwise
from convgen.kernels.depthwise_1d import Depthwise1d
from convgen.kernels.detection import Decoding, Suppression
from convgen.kernels.direct import Direct
from convgen.kernels.elementwise import Map
from convgen.kernels.family import Family
from convgen.kernels.grouped import Grouped
from convgen.kernels.im2col import Im2col
from convgen.kernels.implicit_gemm.family import ImplicitGemm
from convgen.kernels.matmul import TiledMatmul
from convgen.kernels.narrow.family import Narrow
from convgen.kernels.reduce import Reduce
from convgen.kernels.separable import SeparableFamily
from convgen.kernels.stem.family import Stem
from convgen.kernels.transpose import TiledTranspose
from convgen.kernels.wgmma.family import Wgmma

FAMILIES: tuple[Family[Any, Any], ...] = (
    # Convolutions, from the most special to the most general.
    Depthwise1d(),
    Depthwise(),
    Banded(),
    Grouped(),
    Stem(),
    Narrow(),
    Wgmma(),
    ImplicitGemm(),
    Direct(),
    Im2col(),
    SeparableFamily(),
    # Everything else.
    TiledTranspose(),
    Map(),
    Reduce(),
    Pooling(),
    Unpooling(),
    Upsampling(),
    Padding(),
    Decoding(),
    Suppression(),
    TiledMatmul(),
)
