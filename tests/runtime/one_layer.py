"""One convolution, and the queues to run it on, for the tests of order and of memory."""

import numpy as np

import gpudnn as dnn
from gpudnn import reference

RNG = np.random.default_rng(0)
X = RNG.integers(-3, 4, (2, 32, 32, 16)).astype(np.float32).transpose(0, 3, 1, 2)  # large enough to be pooled
W = RNG.integers(-3, 4, (16, 16, 3, 3)).astype(np.float32)
Y = reference.conv(X, W, padding=1)


def layer(x, w, **options):
    return dnn.conv(x, w, padding=1, **options)


def primitive(engine):
    return dnn.Convolution(engine, dnn.describe(X), dnn.describe(W), padding=1)


def other_queue(engine, kind="default"):
    import dpctl

    return dpctl.SyclQueue(engine.queue.sycl_context, engine.queue.sycl_device, property=kind)


def keep_busy(engine):
    """Queue some tens of milliseconds of work, so that whatever fails to wait for it runs too early."""
    x, w = engine.array(np.tile(X, (32, 1, 1, 1))), engine.array(W)
    for _ in range(20):
        layer(x, w)
