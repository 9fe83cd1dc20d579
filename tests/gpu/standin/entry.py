"""What libcuda.c imports. Importing a file of calls exports them."""

from tests.gpu.standin import driver, graphs
from tests.gpu.standin.abi import lookup

__all__ = ["driver", "graphs", "lookup"]
