"""What transposed convolution needs beside the forward kernels."""
