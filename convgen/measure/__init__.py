"""All that tries kernels on a GPU: comparing with `direct`, timing beside cuDNN, and tuning."""
