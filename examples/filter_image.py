"""Find the edges in a photograph: blur, Sobel and threshold, as three gpudnn calls on dpnp arrays.

    python examples/filter_image.py [PHOTO] [--folder FOLDER]

Saves before.png and after.png. The default photograph is NASA's, of Eileen Collins, and comes with scikit-image.
"""

import argparse
import sys
from pathlib import Path

import dpnp
import numpy as np
from PIL import Image
from skimage import data

import gpudnn as dnn  # before the first dpnp array is made, so that dpnp finds the CPU device

LUMA = np.array([0.299, 0.587, 0.114])
BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16
SOBEL = np.outer([1, 2, 1], [-1, 0, 1]) / 8

# Weights are (output channels, input channels, height, width).
GREY_BLUR = np.einsum("c,h,w->chw", LUMA, BINOMIAL, BINOMIAL)[None].astype(np.float32)
GRADIENTS = np.stack([SOBEL, SOBEL.T])[:, None].astype(np.float32)


def find_edges(photo: dpnp.ndarray, threshold: float) -> dpnp.ndarray:
    """From u8 pixels, (height, width, 3), to 255 where brightness changes by over `threshold` a pixel, and else 0."""
    # gpudnn's shapes are (batch, channels, height, width). This is a view: the channels stay last in memory.
    x = photo[None].transpose(0, 3, 1, 2)
    # Padding with zeros would darken the border, and the next step would find an edge there.
    grey = dnn.conv(x, dpnp.asarray(GREY_BLUR), padding="same", padding_mode="reflect")
    squares = dnn.conv(
        grey, dpnp.asarray(GRADIENTS), padding="same", padding_mode="replicate", post=[dnn.post.square()]
    )
    # One pass over memory does the sum, the root, the comparison and the conversion.
    post = [dnn.post.sqrt(), dnn.post.gt(threshold), dnn.post.mul(255)]
    return dnn.binary("add", squares[0, 0], squares[0, 1], post=post, dtype=dnn.u8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", nargs="?", type=Path)
    parser.add_argument("--threshold", type=float, default=10.0, help="in grey levels a pixel; default: %(default)s")
    parser.add_argument("--folder", type=Path, default=Path(), help="where the pictures go; default: here")
    args = parser.parse_args()
    try:
        pixels = np.array(Image.open(args.photo).convert("RGB")) if args.photo else data.astronaut()
    except OSError as error:
        sys.exit(f"cannot read the photograph {args.photo}: {error.strerror or error}")

    edges = find_edges(dpnp.asarray(pixels), args.threshold)
    share = int(dpnp.count_nonzero(edges)) / edges.size  # results are dpnp arrays, and dpnp waits for them by itself

    args.folder.mkdir(parents=True, exist_ok=True)
    before, after = args.folder / "before.png", args.folder / "after.png"
    Image.fromarray(pixels).save(before)
    Image.fromarray(dpnp.asnumpy(edges)).save(after)
    print(f"{share:.1%} of the pixels are on an edge; saved {before} and {after}")


if __name__ == "__main__":
    main()
