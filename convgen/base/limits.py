"""The largest inputs that convgen takes. Each lies well above what real networks need."""

# Kernels index with 32 bits. A larger batch runs in chunks, and a larger sample has offsets of 64 bits.
LAUNCH_ELEMENTS = 2**30
SAMPLE_ELEMENTS = 2**36
WEIGHT_ELEMENTS = 2**30
PARAMETERS = 2**32  # in all of a net's weights
RANK = 8
# Cells under one convolution's filter, and the largest stride of a transposed one, over all axes.
KERNEL_TAPS = 2**16
PHASES = 2**12
# In one sample's non-maximum suppression.
BOXES = 2**16
LAYERS = 10_000
# Of one expression's text.
EXPRESSION_LENGTH = 4096
EXPRESSION_DEPTH = 100
EXPRESSION_OPERATIONS = 256
# Protobuf's own limit. External data does not count.
ONNX_BYTES = 2**31 - 1
ONNX_NODES = 100_000
# The results of folding a model's constants may hold this many elements, and so many copies of its weights.
FOLDED_ELEMENTS = 2**26
FOLDS_OF_A_WEIGHT = 4
SPEC_BYTES = 4 * 2**20
TUNING_BYTES = 32 * 2**20
MANIFEST_BYTES = 64 * 2**20
NAME_LENGTH = 64
PICTURE_PIXELS = 2**26
