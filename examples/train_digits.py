"""Train a small convolutional network to read handwritten digits, with gpudnn's backward functions and no framework.

    python examples/train_digits.py [--engine E]

The arrays are dpnp's on `sycl`, NumPy's on `host` and CuPy's on `cuda`; the code is the same. The 8x8 images come with
scikit-learn, and are E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", from the UCI repository.
"""

import argparse
import math
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import gpudnn as dnn

Array = Any

EPOCHS, BATCH, HELD_OUT = 8, 32, 357  # which leaves 45 whole batches to train on
LEARNING_RATE, MOMENTUM = 0.03, 0.9
RELU, WINDOW = dnn.post.relu(), (2, 2)
# Two 3x3 convolutions, then pooling to 4x4, then the classifier: a convolution as large as its input.
SHAPES = ((16, 1, 3, 3), (32, 16, 3, 3), (10, 32, 4, 4))


def initial_parameters(random: np.random.Generator) -> list[np.ndarray]:
    """Weights and bias for each layer in turn, with He's scaling."""
    parameters = []
    for shape in SHAPES:
        weights = random.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[1:]))
        parameters += [weights, np.zeros(shape[0], np.float32)]
    return parameters


def forward(parameters: list[Array], images: Array) -> tuple[Array, tuple[Array, ...]]:
    """The probability of each digit, and what the backward pass needs to remember."""
    w1, b1, w2, b2, w3, b3 = parameters
    first = dnn.conv(images, w1, b1, padding=1, post=[RELU], layout="nhwc")
    second = dnn.conv(first, w2, b2, padding=1, post=[RELU])
    pooled, winners = dnn.max_pool(second, WINDOW, return_indices=True)
    return dnn.softmax(dnn.conv(pooled, w3, b3), axis=1), (first, second, pooled, winners)


def gradients(parameters: list[Array], images: Array, targets: Array) -> list[Array]:
    """Of the mean cross-entropy, for each parameter. `diff` is its gradient for one activation after another."""
    w1, _, w2, _, w3, _ = parameters
    probabilities, (first, second, pooled, winners) = forward(parameters, images)

    diff = (probabilities - targets) / len(images)
    layer3 = dnn.conv_backward_weights(pooled, diff, w3.shape)
    diff = dnn.conv_backward_data(diff, w3, pooled.shape)
    diff = dnn.max_pool_backward(diff, winners, second.shape, WINDOW)

    # The fused relu's input was never stored. Its output will do, since that is positive in the same places.
    diff = dnn.eltwise_backward(diff, second, RELU)
    layer2 = dnn.conv_backward_weights(first, diff, w2.shape, padding=1)
    diff = dnn.conv_backward_data(diff, w2, first.shape, padding=1)

    diff = dnn.eltwise_backward(diff, first, RELU)
    layer1 = dnn.conv_backward_weights(images, diff, w1.shape, padding=1)
    return [*layer1, *layer2, *layer3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", help="sycl, sycl:gpu, sycl:cpu, cuda or host; default: the best that there is")
    engine = dnn.Engine(parser.parse_args().engine)
    print(f"training on {engine.name} ({engine.hardware})")

    random, digits = np.random.default_rng(0), load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    targets = np.eye(10, dtype=np.float32)[digits.target, :, None, None]
    held_out, training = np.split(random.permutation(len(images)), [HELD_OUT])

    parameters = [engine.array(values) for values in initial_parameters(random)]
    velocities = [engine.array(np.zeros(parameter.shape, np.float32)) for parameter in parameters]
    for epoch in range(1, EPOCHS + 1):
        order = random.permutation(training)
        x, y = engine.array(images[order]), engine.array(targets[order])
        for start in range(0, len(order), BATCH):
            found = gradients(parameters, x[start : start + BATCH], y[start : start + BATCH])
            for parameter, velocity, gradient in zip(parameters, velocities, found, strict=True):
                dnn.binary("add", velocity, gradient, scales=(MOMENTUM, 1), out=velocity)
                dnn.binary("sub", parameter, velocity, scales=(1, LEARNING_RATE), out=parameter)

        probabilities, _ = forward(parameters, engine.array(images[held_out]))
        accuracy = np.mean(dnn.to_numpy(probabilities).argmax(axis=1).ravel() == digits.target[held_out])
        print(f"epoch {epoch:2}: {accuracy:.1%} of the held-out digits are right")


if __name__ == "__main__":
    main()
