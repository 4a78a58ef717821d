"""A matmul on the matrix cores, through shared memory. Where a device has none, `@` is multiply-adds."""

from functools import cache

import numpy as np

import tilewright as tw

VECTOR = 8  # f16 in 16 bytes: the widest access, and one row of an ldmatrix


@cache
def matrix_core_matmul(tile_m, tile_n, tile_k, threads):
    """D = A @ B in f16, with f32 accumulators. N and K must be multiples of 8."""
    w = tw.KernelWriter("matrix_core_matmul", threads)
    m, n, k = (w.scalar(name, "i32") for name in "mnk")
    a = w.view(w.input("a", "f16"), (m, k), vector=VECTOR)
    b = w.view(w.input("b", "f16"), (k, n), vector=VECTOR)
    d = w.view(w.output("d", "f16"), (m, n), vector=VECTOR)
    row, column = w.let("row", w.block_ids[1] * tile_m), w.let("column", w.block_ids[0] * tile_n)

    def stages(name, rows, columns):
        """Two halves of shared memory. A vector of padding puts neighbouring rows in different banks."""
        pitch = columns + VECTOR
        memory = w.shared(name, "f16", 2 * rows * pitch)
        return lambda half: w.view(memory, (rows, columns), (pitch, 1), half * (rows * pitch), vector=VECTOR)

    def stage(half, step):
        """Past an edge of M, N or K, the views' masks give zeros. NVIDIA's cards copy in the background."""
        a_stage(half).store(0, 0, a.load(row, step, (tile_m, tile_k), per="block"))
        b_stage(half).store(0, 0, b.load(step, column, (tile_k, tile_n), per="block"))

    a_stage, b_stage = stages("a_stage", tile_m, tile_k), stages("b_stage", tile_k, tile_n)
    acc = w.variable("acc", w.tile((tile_m, tile_n), per="block"))
    half = w.variable("half", 0)
    stage(half, 0)
    with w.loop("step", 0, k, tile_k) as step:
        w.barrier()
        w.comment("Every thread has left the other half, so the next step can go there while this one is multiplied.")
        stage(half ^ 1, step + tile_k)
        acc += a_stage(half) @ b_stage(half)
        half ^= 1
    d.store(row, column, w.cast(acc, "f16"))
    return w.finish()


def multiply(a, b, d, device=None, tile=(128, 256, 64), threads=256):
    """The default tile is for NVIDIA's cards. It takes 102 KiB of shared memory, which not every device has."""
    (m, k), n = a.shape, b.shape[1]
    grid = -(-n // tile[1]), -(-m // tile[0])
    matrix_core_matmul(*tile, threads).run(grid, device, a=a, b=b, d=d, m=m, n=n, k=k)
    return d


if __name__ == "__main__":
    a, b = (np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in [(70, 72), (72, 88)])
    for device in ("emulator:sm_90", "emulator:gfx942", "cpu"):
        d = multiply(a, b, np.empty((70, 88), np.float16), device, tile=(64, 64, 32), threads=128)
        print(f"{device}: {tw.check(d, a, b)}")
