"""Array programs of the kinds that scientists write. `xp` is NumPy, dpnp, CuPy, JAX or torch.

Each has a function that makes its NumPy arguments, with about `n` elements in the largest array that it computes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = Any
Draw = Callable[..., Any]  # a shape to random floats between 0 and 1


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[int, Draw], tuple[Any, ...]]


PROGRAMS: dict[str, Program] = {}


def program(arguments: Callable[[int, Draw], tuple[Any, ...]]) -> Callable[[Any], Any]:
    return lambda function: PROGRAMS.setdefault(function.__name__, Program(function, arguments)).function


def grids(count: int, rank: int = 2) -> Callable[[int, Draw], tuple[Any, ...]]:
    return lambda n, draw: tuple(draw(*[round(n ** (1 / rank))] * rank) for _ in range(count))


def with_interior(x: Array, values: Array) -> Array:
    """JAX cannot assign to a slice."""
    index = (slice(1, -1),) * x.ndim
    if hasattr(type(x), "at"):
        return x.at[index].set(values)
    x[index] = values
    return x


def laplacian(u: Array) -> Array:
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def periodic_laplacian(xp: Any, u: Array) -> Array:
    return xp.roll(u, 1, axis=0) + xp.roll(u, -1, axis=0) + xp.roll(u, 1, axis=1) + xp.roll(u, -1, axis=1) - 4 * u


@program(grids(3))
def wave(xp: Any, u: Array, old: Array, speed: Array) -> Any:
    new = 2 * u - old
    return with_interior(new, new[1:-1, 1:-1] + 0.1 * speed[1:-1, 1:-1] ** 2 * laplacian(u))


@program(grids(1))
def jacobi(xp: Any, u: Array) -> Any:
    new = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return new, xp.max(xp.abs(new - u[1:-1, 1:-1]))


@program(grids(1, rank=3))
def heat_3d(xp: Any, u: Array) -> Any:
    i = slice(1, -1)
    around = u[2:, i, i] + u[:-2, i, i] + u[i, 2:, i] + u[i, :-2, i] + u[i, i, 2:] + u[i, i, :-2]
    return with_interior(xp.copy(u), u[i, i, i] + 0.1 * (around - 6 * u[i, i, i]))


@program(grids(2))
def gray_scott(xp: Any, u: Array, v: Array) -> Any:
    reaction = u * v * v
    return (
        u + 0.16 * periodic_laplacian(xp, u) - reaction + 0.035 * (1 - u),
        v + 0.08 * periodic_laplacian(xp, v) + reaction - 0.1 * v,
    )


@program(grids(3))
def cavity_flow(xp: Any, u: Array, v: Array, p: Array) -> Any:
    i, dt, h, viscosity = slice(1, -1), 0.001, 0.05, 0.1

    def advanced(w: Array, gradient: Array) -> Array:
        advection = u[i, i] * (w[i, i] - w[i, :-2]) + v[i, i] * (w[i, i] - w[:-2, i])
        inside = w[i, i] - dt / h * advection - dt / (2 * h) * gradient + viscosity * dt / h**2 * laplacian(w)
        return with_interior(xp.zeros_like(w), inside)

    return advanced(u, p[i, 2:] - p[i, :-2]), advanced(v, p[2:, i] - p[:-2, i])


@program(lambda n, draw: (draw(n) * 50 + 75, draw(n) * 50 + 75, draw(n) + 0.25))
def black_scholes(xp: Any, price: Array, strike: Array, years: Array) -> Any:
    def normal(x: Array) -> Array:
        return 0.5 + 0.5 * xp.tanh(0.7978845608 * (x + 0.044715 * x**3))

    rate, volatility = 0.03, 0.3
    spread = volatility * xp.sqrt(years)
    d1 = (xp.log(price / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * xp.exp(-rate * years)
    call = price * normal(d1) - discounted * normal(d1 - spread)
    return call, call - price + discounted


@program(lambda n, draw: (draw(n) * 6 - 3,))
def monte_carlo(xp: Any, z: Array) -> Any:
    final = 100 * xp.exp(0.01 + 0.2 * z)
    return xp.mean(xp.where(final > 105, final - 105, 0.0)) * math.exp(-0.03)


@program(lambda n, draw: (draw(math.isqrt(n // 3), 3), draw(math.isqrt(n // 3), 3)))
def distances(xp: Any, a: Array, b: Array) -> Any:
    return xp.sqrt(xp.sum((a[:, None, :] - b[None, :, :]) ** 2, axis=-1))


@program(lambda n, draw: (draw(max(n // 160, 1), 16), draw(10, 16)))
def k_means(xp: Any, points: Array, centres: Array) -> Any:
    squares = xp.sum((points[:, None] - centres[None]) ** 2, axis=2)
    return xp.argmin(squares, axis=1), xp.sum(xp.min(squares, axis=1))


@program(lambda n, draw: (draw(math.isqrt(n // 3), 3), draw(math.isqrt(n // 3))))
def n_body(xp: Any, position: Array, mass: Array) -> Any:
    apart = position[None, :, :] - position[:, None, :]
    pull = mass * (xp.sum(apart**2, axis=2) + 0.01) ** -1.5
    return xp.sum(apart * pull[:, :, None], axis=1)


@program(lambda n, draw: (draw(math.isqrt(n), math.isqrt(n)).round(),))
def life(xp: Any, board: Array) -> Any:
    rows = board + xp.roll(board, 1, axis=0) + xp.roll(board, -1, axis=0)
    around = rows + xp.roll(rows, 1, axis=1) + xp.roll(rows, -1, axis=1) - board
    return xp.where((around == 3) | ((board == 1) & (around == 2)), 1, xp.zeros_like(board))


@program(lambda n, draw: (draw(8, math.isqrt(n // 24), math.isqrt(n // 24), 3) * 255,))
def normalize_images(xp: Any, images: Array) -> Any:
    x = images / 255
    centred = x - xp.mean(x, axis=(1, 2), keepdims=True)
    return xp.clip(centred / xp.sqrt(xp.mean(centred**2, axis=(1, 2), keepdims=True) + 1e-6), -1.5, 1.5)


@program(grids(1))
def sobel(xp: Any, image: Array) -> Any:
    across, down = image[:, 2:] - image[:, :-2], image[2:] - image[:-2]
    gx, gy = across[:-2] + 2 * across[1:-1] + across[2:], down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return xp.sqrt(gx**2 + gy**2)


@program(grids(1))
def softmax(xp: Any, x: Array) -> Any:
    weights = xp.exp(x - xp.max(x, axis=1, keepdims=True))
    return weights / xp.sum(weights, axis=1, keepdims=True)


@program(lambda n, draw: tuple(draw(n) * np.pi / 2 for _ in range(4)))
def haversine(xp: Any, lat1: Array, lon1: Array, lat2: Array, lon2: Array) -> Any:
    a = xp.sin((lat2 - lat1) / 2) ** 2 + xp.cos(lat1) * xp.cos(lat2) * xp.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371 * xp.arctan2(xp.sqrt(a), xp.sqrt(1 - a))


def rows(length: int) -> Callable[[int, Draw], tuple[Any, ...]]:
    return lambda n, draw: (draw(max(n // length, 1), length), draw(length), draw(length))


@program(rows(768))
def layer_norm(xp: Any, x: Array, scale: Array, shift: Array) -> Any:
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * scale + shift


@program(rows(100))
def cross_entropy(xp: Any, logits: Array, weights: Array, _: Array) -> Any:
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    log_probability = shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))
    return -xp.mean(xp.sum(weights * log_probability, axis=1))


@program(lambda n, draw: (draw(n), draw(n)))
def linear_fit(xp: Any, x: Array, y: Array) -> Any:
    slope = (xp.mean(x * y) - xp.mean(x) * xp.mean(y) + 1) / (xp.mean(x * x) - xp.mean(x) ** 2)
    return slope, xp.max(y) - xp.min(y)


@program(rows(64))
def standardize_columns(xp: Any, x: Array, *_: Array) -> Any:
    low, high = xp.min(x, axis=0), xp.max(x, axis=0)
    return (x - xp.mean(x, axis=0)) / (high - low)


@program(lambda n, draw: tuple(draw(n) for _ in range(3)))
def conjugate_gradient(xp: Any, x: Array, r: Array, p: Array) -> Any:
    image = 4 * p - xp.roll(p, 1, axis=0) - xp.roll(p, -1, axis=0)
    before = xp.dot(r, r)
    step = before / xp.dot(p, image)
    x, r = x + step * p, r - step * image
    return x, r, r + xp.dot(r, r) / before * p


@program(lambda n, draw: tuple(draw(n) for _ in range(4)))
def adam(xp: Any, weights: Array, gradient: Array, m: Array, v: Array) -> Any:
    m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
    return weights - 1e-3 * (m / 0.19) / (xp.sqrt(v / 0.002) + 1e-8), m, v


@program(lambda n, draw: (draw(n // 3, 3) + 0.1, draw(n // 3, 3)))
def orbits(xp: Any, position: Array, velocity: Array) -> Any:
    radius = xp.sqrt(xp.sum(position**2, axis=1, keepdims=True))
    velocity = velocity - 0.001 * position / radius**3
    return position + 0.001 * velocity, velocity, 0.5 * xp.sum(velocity**2)


@program(lambda n, draw: (draw(3, n // 3),))
def lorenz(xp: Any, state: Array) -> Any:
    def slope(s: Array) -> Array:
        return xp.stack([10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]])

    k1 = slope(state)
    k2 = slope(state + 0.005 * k1)
    k3 = slope(state + 0.005 * k2)
    return state + 0.01 / 6 * (k1 + 2 * k2 + 2 * k3 + slope(state + 0.01 * k3))


@program(grids(2))
def mandelbrot(xp: Any, real: Array, imaginary: Array) -> Any:
    x = y = count = xp.zeros_like(real)
    for _ in range(8):
        x, y = xp.clip(x * x - y * y + real, -4, 4), xp.clip(2 * x * y + imaginary, -4, 4)
        count = count + 1 / (1 + x * x + y * y)
    return count


@program(grids(2))
def poisson(xp: Any, p: Array, source: Array) -> Any:
    around = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
    new = with_interior(xp.copy(p), 0.25 * (around - 0.01 * source[1:-1, 1:-1]))
    return new, xp.sqrt(xp.sum((new - p) ** 2) / xp.sum(p**2))


@program(lambda n, draw: (draw(9, math.isqrt(n // 9), math.isqrt(n // 9)) + 1,))
def lattice_boltzmann(xp: Any, f: Array) -> Any:
    moves = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)]
    density = xp.sum(f, axis=0)
    u, v = (sum(move[axis] * f[i] for i, move in enumerate(moves) if move[axis]) / density for axis in (0, 1))
    streamed = []
    for i, (x, y) in enumerate(moves):
        along = 3 * (x * u + y * v)
        balance = density * 4 / 9 / 4 ** (x * x + y * y) * (1 + along + along**2 / 2 - 1.5 * (u * u + v * v))
        streamed.append(xp.roll(xp.roll(f[i] + 0.6 * (balance - f[i]), x, axis=0), y, axis=1))
    return xp.stack(streamed)


@program(lambda n, draw: (draw(math.isqrt(n // 3), math.isqrt(n // 3), 3),))
def blurred_gray(xp: Any, image: Array) -> Any:
    gray, weights = 0.299 * image[..., 0] + 0.587 * image[..., 1] + 0.114 * image[..., 2], (1, 4, 6, 4, 1)
    height, width = gray.shape
    across = sum(w / 16 * gray[:, i : width - 4 + i] for i, w in enumerate(weights))
    return sum(w / 16 * across[i : height - 4 + i] for i, w in enumerate(weights))
