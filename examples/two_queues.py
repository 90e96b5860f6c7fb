"""A pipeline over two SYCL queues, ordered by events: one convolves a frame while the other pools the frame before.

    python examples/two_queues.py

It uses primitives, which are planned once, write into arrays that you give them, and return an event at once.
"""

import sys

import dpctl
import dpnp
import numpy as np

import gpudnn as dnn  # before the first queue is made, so that dpctl finds the CPU device

FRAMES = 8


def main() -> None:
    # Queues can share memory if they share a context.
    first = dpctl.SyclQueue()
    second = dpctl.SyclQueue(first.sycl_context, first.sycl_device)

    # A primitive is made from descriptors. The layout "any" lets it choose how its weights are packed.
    frame = dnn.Desc((1, 16, 64, 64), dnn.f32, "nhwc")
    filters = dnn.Desc((32, 16, 3, 3), dnn.f32, "any")
    conv = dnn.Convolution(dnn.Engine(first), src=frame, weights=filters, padding=1, post=[dnn.post.relu()])
    pool = dnn.MaxPool(dnn.Engine(second), src=conv.dst, kernel=(2, 2))
    print(conv.explain(), pool.explain(), sep="\n")

    random = np.random.default_rng(0)
    weights = conv.engine.array(random.standard_normal(filters.shape, np.float32))
    packed = dnn.reorder(weights, conv.weights)
    frames = [dnn.reorder(conv.engine.array(random.random(frame.shape, np.float32)), frame) for _ in range(FRAMES)]
    results = [pool.engine.empty(pool.dst) for _ in frames]

    # The frames take turns in two buffers. An array belongs to one queue, so the second gets views: nothing is copied.
    buffers = [conv.engine.empty(conv.dst) for _ in range(2)]
    views = [buffer.to_device(second) for buffer in buffers]

    # Work on one queue is ordered for you. Between queues, it is ordered by `depends`. This loop never waits.
    last_reads: list[list[dpctl.SyclEvent]] = [[], []]
    for number, (src, dst) in enumerate(zip(frames, results, strict=True)):
        turn = number % 2
        written = conv(src=src, weights=packed, dst=buffers[turn], depends=last_reads[turn])
        last_reads[turn] = [pool(src=views[turn], dst=dst, depends=[written])]
    pool.engine.wait()

    for number, (src, dst) in enumerate(zip(frames, results, strict=True)):
        expected = dnn.max_pool(dnn.conv(src, weights, padding=1, post=[dnn.post.relu()]), (2, 2))
        if not np.allclose(dpnp.asnumpy(dst), dpnp.asnumpy(expected), atol=1e-4):
            sys.exit(f"frame {number} differs from the result on one queue")
    print(f"all {FRAMES} frames equal the result on one queue")


if __name__ == "__main__":
    main()
