"""The three commands of gpu.sh: prove the kernels on a card, time them beside cuDNN, and tune them."""
