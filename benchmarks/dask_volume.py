"""Convolve a volume of four times the workers' memory, from Zarr to Zarr, and check all of it.

python benchmarks/dask_volume.py [--folder FOLDER]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

import primdispatch as pdx
import primdispatch.dask

WORKERS, LIMIT = 2, 512 << 20
SIZE, CHUNK = 1024, 128  # 4 GiB of f32, in chunks of 8 MiB


def peak_bytes():
    status = Path("/proc/self/status")
    if status.exists():  # getrusage counts the parent's pages from before the exec
        return int(status.read_text().split("VmHWM:")[1].split()[0]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def create(path):
    shape, chunks = (1, SIZE, SIZE, SIZE), (1, CHUNK, CHUNK, CHUNK)
    return zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", compressors=None)


def worst_error(src, dst, weights):
    """Against one machine, in slabs that are cut elsewhere than the chunks."""
    worst, depth = 0.0, 200
    for start in range(0, SIZE, depth):
        stop = min(start + depth, SIZE)
        padding = [(int(start == 0), int(stop == SIZE)), 1, 1]
        slab = src[:, max(start - 1, 0) : stop + 1]
        expected = pdx.conv(slab, weights, padding=padding, padding_mode="reflect")
        wrong = dst[:, start:stop] - expected
        worst = max(worst, float(np.abs(wrong).max() / np.abs(expected).max()))
    return worst


def main(folder):
    src, dst = create(folder / "src.zarr"), create(folder / "dst.zarr")
    da.random.default_rng(0).random(src.shape, "float32", chunks=src.chunks).store(src, lock=False)
    weights = np.random.default_rng(0).standard_normal((1, 1, 3, 3, 3), "float32")
    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=LIMIT,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=str(folder),
    )
    with cluster, Client(cluster) as client:
        workers, start = set(client.nthreads()), time.perf_counter()
        y = primdispatch.dask.conv(da.from_zarr(src), weights, padding=1, padding_mode="reflect")
        y.store(dst, lock=False)
        seconds, peaks = time.perf_counter() - start, client.run(peak_bytes)
    print(f"{src.nbytes >> 20} MiB through {WORKERS} workers of {LIMIT >> 20} MiB: {seconds:.0f} s")
    print("peak resident MiB:", *(peak >> 20 for peak in peaks.values()))
    print("workers restarted:", len(workers - set(peaks)))
    error = worst_error(src, dst, weights)
    print(f"largest difference from one machine, over the largest value: {error:.1e}")
    return 0 if error <= 2e-5 else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="for about 12 GiB of temporary files")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as temporary:
        raise SystemExit(main(Path(temporary)))
