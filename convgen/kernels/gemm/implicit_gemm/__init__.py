"""A convolution as a tiled matrix product whose left matrix is gathered from the input as it is needed."""
