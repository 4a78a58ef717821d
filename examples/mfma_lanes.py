"""Runs AMD's v_mfma_f32_16x16x4_f32 on 64 lanes, with no card: D = A @ B + C."""

import numpy as np

import tilewright as tw

mfma = tw.instruction("v_mfma_f32_16x16x4_f32", "gfx942")
random = np.random.default_rng(0)
a, b, c = (random.integers(-4, 5, shape).astype(np.float32) for shape in [(16, 4), (4, 16), (16, 16)])
d = np.zeros((16, 16), np.float32)


def wave(lane):
    # `tilewright layout v_mfma_f32_16x16x4_f32` draws this: one element of A and of B, and four of C.
    group, place = divmod(lane.id, 16)
    rows = slice(4 * group, 4 * group + 4)
    d[rows, place] = lane.execute(mfma, a[place, group], b[group, place], c[rows, place])


tw.run_lanes(wave, lanes=64)

for name, matrix in [("A", a), ("B", b), ("C", c), ("D = A @ B + C", d)]:
    print(f"{name}\n{np.array2string(matrix.astype(int), max_line_width=120)}\n")
assert np.array_equal(d, a @ b + c)
print("It equals NumPy's answer.")
