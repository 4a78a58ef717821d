"""A matmul with no shared memory, as mobile GPUs like it: each thread makes m0×n0 results, in steps of k0."""

import numpy as np

import tilewright as tw


def direct_matmul(m0=4, n0=4, k0=4):
    """D = A @ B, for M ≥ m0 and N ≥ n0. A block is 8×8 threads."""
    w = tw.KernelWriter("direct_matmul", threads=64)
    m, n, k = (w.scalar(name, "i32") for name in "mnk")
    # A tile that an edge would cut moves back inside, so nothing needs a mask.
    a = w.view(w.input("a", "f32"), (m, k), edges=("overlapping", "none"))
    b = w.view(w.input("b", "f32"), (k, n), edges=("none", "overlapping"))
    d = w.view(w.output("d", "f32"), (m, n), edges="overlapping")
    row = w.let("row", (w.block_ids[1] * 8 + w.thread_id // 8) * m0)
    column = w.let("column", (w.block_ids[0] * 8 + w.thread_id % 8) * n0)

    with w.when((row < m) & (column < n)):
        acc = w.variable("acc", w.tile((m0, n0)))
        with w.loop("step", 0, k - k0 + 1, k0) as step:
            acc += a.load(row, step, (m0, k0)) @ b.load(step, column, (k0, n0))
        with w.loop("leftover", k - k % k0, k) as step:
            acc += a.load(row, step, (m0, 1)) @ b.load(step, column, (1, n0))
        d.store(row, column, acc)
    return w.finish()


def multiply(a, b, d, device=None, m0=4, n0=4, k0=4):
    (m, k), n = a.shape, b.shape[1]
    direct_matmul(m0, n0, k0).run((-(-n // (8 * n0)), -(-m // (8 * m0))), device, a=a, b=b, d=d, m=m, n=n, k=k)
    return d


if __name__ == "__main__":
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(37, 23), (23, 45)])
    print(tw.check(multiply(a, b, np.empty((37, 45), np.float32), "emulator:sm_90"), a, b))
