"""What libcuda.c imports. Importing a file of calls exports them."""

from tests.standin import driver, graphs
from tests.standin.abi import lookup

__all__ = ["driver", "graphs", "lookup"]
