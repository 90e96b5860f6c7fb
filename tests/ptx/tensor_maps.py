"""Which bytes a TMA copy moves, and where they lie in shared memory."""

import numpy as np


def _pixels(geometry, start):
    """In im2col mode, the box's lines walk the bounding box from the inside out, and then go on to the next image."""
    pixel, found = list(start), []
    spans = [(low, size - 1 + high) for (low, high), size in zip(geometry.corners, geometry.sizes[1:], strict=False)]
    assert all(low <= x <= high for x, (low, high) in zip(pixel, spans, strict=False)), "it starts outside the corners"
    for _ in range(geometry.box[1]):
        found.append(pixel.copy())
        for axis, ((low, high), step) in enumerate(zip(spans, geometry.steps, strict=True)):
            pixel[axis] += step
            if pixel[axis] <= high:
                break
            pixel[axis] = low
        else:
            pixel[-1] += 1
    return np.array(found)


def box(geometry, at, offsets):
    """For each byte of each line, its distance from the map's address, and whether it lies in the tensor."""
    (elements, count), size = geometry.box, geometry.element_bytes
    assert all(0 < x < 2**40 and x % 16 == 0 for x in geometry.strides) and at[0] * size % 16 == 0
    assert count <= (1024 if geometry.corners else 256)
    if geometry.corners:
        lines = _pixels(geometry, at[1:])
        lines[:, : len(offsets)] += np.array(offsets, int)
    else:
        lines = np.tile(at[1:], (count, 1))
        lines[:, 0] += np.arange(count)
    byte = at[0] * size + np.arange(elements * size)
    has_line = ((lines >= 0) & (lines < geometry.sizes[1:])).all(axis=1)
    exists = has_line[:, None] & (byte >= 0) & (byte < geometry.sizes[0] * size)
    return (lines @ geometry.strides)[:, None] + byte, exists


def swizzled(start, shape):
    """The addresses of a box whose lines are as long as its swizzle."""
    assert start % 128 == 0 and shape[1] in (32, 64, 128)
    plain = start + np.arange(shape[0] * shape[1]).reshape(shape)
    return plain ^ (plain >> 7) % (shape[1] // 16) << 4
