"""Blur a 3-D volume chunk by chunk on Dask workers, and get exactly the result of blurring it whole.

    python examples/dask_volume.py [--engine E]

Each worker is a process on this computer. It opens its own engine, and shares compiled kernels through the disk cache.
"""

import argparse
import sys

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import gpudnn as dnn

SIGMA, HALO = 1.5, 6


def blur(volume: np.ndarray, engine_name: str) -> np.ndarray:
    """Each sum adds its terms in one order, so it does not depend on how the work is divided."""
    src = dnn.Engine(engine_name).array(volume)
    return dnn.to_numpy(dnn.ndimage.gaussian_filter(src, SIGMA, radius=HALO, output=np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", default="host", help="sycl, sycl:gpu, sycl:cpu, cuda or host (the default)")
    args = parser.parse_args()

    volume = np.random.default_rng(0).integers(0, 256, (96, 128, 128), np.uint8)
    whole = blur(volume, args.engine)

    # Each chunk borrows a halo from its neighbours. At the volume's faces it gets none, and `mode` takes over.
    chunks = da.from_array(volume, chunks=(48, 64, 64))
    blurred = chunks.map_overlap(
        blur, depth=HALO, boundary="none", meta=np.empty((0, 0, 0), np.float32), engine_name=args.engine
    )
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # without an address it takes port 8787
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=no_dashboard)
    with cluster, Client(cluster):
        chunked = blurred.compute()

    if not np.array_equal(chunked, whole):
        sys.exit(f"{np.count_nonzero(chunked != whole)} voxels differ from the unchunked result")
    print(f"{chunks.npartitions} chunks of a {volume.shape} volume equal the unchunked result")


if __name__ == "__main__":
    main()
