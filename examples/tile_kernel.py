"""A tiled matmul of your own: run it everywhere, catch a missing barrier, and find its bank conflicts."""

import numpy as np

import tilewright as tw

TILE = 16


def tiled_matmul(pitch=TILE, second_barrier=True):
    """D = A @ B.T, for any sizes. Each thread makes one element. `pitch` is the length of a row in shared memory."""
    w = tw.KernelWriter("tiled_matmul", threads=TILE * TILE)
    a, b, d = w.input("a", "f32"), w.input("b", "f32"), w.output("d", "f32")
    m, n, k = (w.scalar(name, "i32") for name in "mnk")
    a_tile, b_tile = w.shared("a_tile", "f32", TILE * pitch), w.shared("b_tile", "f32", TILE * pitch)

    y, x = w.let("y", w.thread_id // TILE), w.let("x", w.thread_id % TILE)
    across = w.let("across", (n + TILE - 1) // TILE)
    top, left = w.let("top", w.block_id // across * TILE), w.let("left", w.block_id % across * TILE)
    total = w.variable("total", 0.0)
    with w.loop("start", 0, k, TILE) as start:
        w.comment("Each thread fetches one element of each tile. Beyond the edges they are zero.")
        depth = w.let("depth", start + x)
        w.store(a_tile, y * pitch + x, w.load(a, (top + y) * k + depth, mask=(top + y < m) & (depth < k)))
        w.store(b_tile, y * pitch + x, w.load(b, (left + y) * k + depth, mask=(left + y < n) & (depth < k)))
        w.barrier()
        with w.loop("i", 0, TILE) as i:
            from_a = w.load(a_tile, y * pitch + i)
            from_b = w.load(b_tile, x * pitch + i)
            w.assign(total, w.fma(from_a, from_b, total))
        if second_barrier:
            w.barrier()
    w.store(d, (top + y) * n + left + x, total, mask=(top + y < m) & (left + x < n))
    return w.finish()


def multiply(kernel, a, b, device):
    (m, k), n = a.shape, len(b)
    d = np.zeros((m, n), np.float32)
    kernel.run(-(-m // TILE) * -(-n // TILE), device=device, a=a, b=b, d=d, m=m, n=n, k=k)
    return d


def main():
    random = np.random.default_rng(0)
    a, b = random.standard_normal((40, 48), np.float32), random.standard_normal((30, 48), np.float32)

    kernel = tiled_matmul()
    for device in ("cpu", "cuda", "opencl", "webgpu", "emulator:sm_90", "emulator:gfx942"):
        try:
            report = tw.check(multiply(kernel, a, b, device), a, b.T)
        except tw.UnavailableError:
            print(f"{device}: not available here")
        else:
            assert report.ok, report
            print(f"{device}: right")

    print("\nWithout the second barrier:")
    try:
        multiply(tiled_matmul(second_barrier=False), a, b, "emulator:sm_90")
    except tw.KernelError as error:
        print(error)

    for pitch in (TILE, TILE + 2):
        with tw.watch_memory() as traffic:
            multiply(tiled_matmul(pitch), a, b, "emulator:sm_90")
        print(f"\nWith rows of {pitch} in shared memory:\n{traffic}")


if __name__ == "__main__":
    main()
