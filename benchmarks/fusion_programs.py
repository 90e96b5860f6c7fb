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
