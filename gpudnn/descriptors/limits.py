"""The largest problems that gpudnn accepts. Anything beyond is refused before any work is done."""

MAX_RANK = 12
MAX_POST_OPS = 32
MAX_CUSTOM_STEPS = 256
MAX_INNER_BLOCKS = 6
MAX_ELEMENTS = 2**48  # of a tensor, padding and gaps included
MAX_WINDOW = 2**31 - 1  # for a window's size, stride, dilation and padding along one axis
