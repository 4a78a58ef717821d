"""Seeded random problems, exact on small integers, between guard bands.

Types, layouts and epilogues decide the kernel, so each test fixes those and then varies the sizes freely.
"""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    I8,
    I32,
    LAYOUTS,
    Guarded,
    Mirror,
    assert_equal,
    integers,
    normal,
    product,
    put,
)

import tilewright as tw

TYPES = [(F32, F32, F32), (BF16, BF16, BF16), (F16, F16, F32), (I8, I8, I32), (E4M3, F16, F16)]


def size(rng):
    return rng.choice([rng.randint(2, 20), rng.randint(2, 300), 2 ** rng.randint(3, 8) + rng.randint(-1, 1)])


@pytest.mark.parametrize("seed", range(len(TYPES)))
def test_random_layouts_and_sizes(device, seed):
    rng = random.Random(f"{device} {seed}")  # Most of the code is shared, so the devices draw different problems.
    (a_type, b_type, dtype), layouts = TYPES[seed], rng.choices(LAYOUTS, k=4)
    a_batch, b_batch = rng.choice([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,))])
    for _ in range(8):
        m, n, k, alpha = size(rng), size(rng), size(rng), rng.choice([-2, 3])
        a, b = integers((*a_batch, m, k), a_type), integers((*b_batch, k, n), b_type, seed=1)
        c = integers((m, n), dtype, seed=2)
        expected = (alpha * product(a, b) + c.astype(int)).astype(dtype)
        out = Guarded.blank(expected.shape, dtype, device, layouts[3])
        a, b, c = (put(each, device, layout) for each, layout in zip((a, b, c), layouts, strict=False))
        tw.matmul(a, b, c=c, alpha=alpha, out=out.array)
        assert_equal(out.numpy(), expected)


@pytest.mark.parametrize("seed", range(3))
def test_random_broadcasts_and_orders_of_batch_axes(device, seed):
    rng = random.Random(seed)

    def stack(batch, matrix):
        own = [rng.choice([1, extent, extent]) for extent in batch]
        order = rng.sample(range(len(own)), len(own))
        stored = integers((*(own[axis] for axis in order), *matrix), seed=rng.randrange(99))
        return stored.transpose(*np.argsort(order), -2, -1)

    for _ in range(25):
        batch = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        a, b = stack(batch, (2, 7)), stack(batch, (7, 33))
        c = stack(product(a, b).shape[:-2], (2, 33))
        assert_equal(tw.matmul(a, b, c=c, device=device), product(a, b) + c)


def test_views_anywhere_in_one_buffer(device):
    @settings(max_examples=60, derandomize=True, database=None, deadline=None)
    @given(st.lists(st.integers(0, 1500), min_size=4, max_size=4))
    def check(starts):
        def views(whole):
            shapes = [(13, 19), (19, 37), (13, 37), (13, 37)]
            return [whole[at : at + m * n].reshape(m, n) for at, (m, n) in zip(starts, shapes, strict=True)]

        whole = integers(2300)
        expected, mirror = whole.copy(), Mirror(whole, device)
        a, b, c, out = views(expected)
        out[...] = product(a, b) + c
        a, b, c, out = map(mirror, views(whole))
        tw.matmul(a, b, c=c, out=out)
        assert_equal(mirror.numpy(), expected)

    check()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_same_call_gives_the_same_bits(device, dtype):
    a, b = put(normal((16, 8192), dtype), device), put(normal((8192, 24), dtype), device)
    runs = 100 if device in ("cpu", "cuda") else 20  # The others may be software, and slow.
    assert len({tw.matmul(a, b, out_dtype=F32).numpy().tobytes() for _ in range(runs)}) == 1
