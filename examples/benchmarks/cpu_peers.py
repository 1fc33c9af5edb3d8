"""The workloads of cpu.py in Triton and in Pallas, with the same tiles, for their interpreters."""

import os

os.environ["TRITON_INTERPRET"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import torch
import triton
import triton.language as tl
from jax.experimental import pallas as pl


@triton.jit
def triton_add(a, b, out, n):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    mask = offsets < n
    tl.store(out + offsets, tl.load(a + offsets, mask) + tl.load(b + offsets, mask), mask)


@triton.jit
def triton_softmax(x, out):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    row = tl.load(x + offsets)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + offsets, weights / tl.sum(weights, 0))


@triton.jit
def triton_rms_norm(x, gain, out):
    columns = tl.arange(0, 1024)
    row = tl.load(x + tl.program_id(0) * 1024 + columns)
    scaled = row * tl.rsqrt(tl.sum(row * row, 0) / 1024 + 1e-6) * tl.load(gain + columns)
    tl.store(out + tl.program_id(0) * 1024 + columns, scaled)


@triton.jit
def triton_matmul(a, b, out, SIZE: tl.constexpr):
    rows, columns = (
        tl.program_id(0) * 64 + tl.arange(0, 64),
        tl.program_id(1) * 64 + tl.arange(0, 64),
    )
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, SIZE, 32):
        depth = k + tl.arange(0, 32)
        left = tl.load(a + rows[:, None] * SIZE + depth[None, :])
        acc = tl.dot(left, tl.load(b + depth[:, None] * SIZE + columns[None, :]), acc)
    tl.store(out + rows[:, None] * SIZE + columns[None, :], acc.to(tl.float16))


@triton.jit
def triton_moe(x, weights, slots, owners, out):
    route, columns = tl.load(slots + tl.program_id(0) * 32 + tl.arange(0, 32)), tl.arange(0, 128)
    live, columns = (route >= 0)[:, None], tl.program_id(1) * 128 + columns
    expert, acc = (
        weights + tl.load(owners + tl.program_id(0)) * 256 * 256,
        tl.zeros((32, 128), tl.float32),
    )
    for k in range(0, 256, 128):
        depth = k + tl.arange(0, 128)
        rows = tl.load(x + (route // 4)[:, None] * 256 + depth[None, :], live, 0.0)
        w = tl.load(expert + columns[None, :] * 256 + depth[:, None])
        # The interpreter's own bf16 dot multiplies the bits as integers.
        acc = tl.dot(rows.to(tl.float32), w.to(tl.float32), acc)
    tl.store(out + route[:, None] * 256 + columns[None, :], acc.to(tl.bfloat16), live)


@triton.jit
def triton_attention(q, k, v, out, LENGTH: tl.constexpr):
    m, lanes = tl.program_id(0), tl.arange(0, 64)
    tile = tl.program_id(1) * LENGTH * 64 + lanes[:, None] * 64 + lanes[None, :]
    queries, acc = tl.load(q + tile + m * 4096), tl.zeros((64, 64), tl.float32)
    peak, total = tl.full((64,), float("-inf"), tl.float32), tl.zeros((64,), tl.float32)
    for n in range(m + 1):
        scores = tl.dot(queries, tl.trans(tl.load(k + tile + n * 4096))) * 0.125
        if n == m:
            scores = tl.where(lanes[:, None] >= lanes[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        acc = tl.dot(weights.to(tl.float16), tl.load(v + tile + n * 4096), acc * decay[:, None])
    tl.store(out + tile + m * 4096, (acc / total[:, None]).to(tl.float16))


def with_triton(name, inputs, like):
    """Returns a function that runs the workload and gives its result."""

    def tensor(array):
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    out = np.empty_like(like)
    tensors = [*map(tensor, inputs), tensor(out)]
    kernel, grid, extra = {
        "add": (triton_add, (like.size // 1024,), (like.size,)),
        "softmax": (triton_softmax, like.shape[:1], ()),
        "RMS norm": (triton_rms_norm, like.shape[:1], ()),
        "matmul": (triton_matmul, (16, 16), (1024,)),
        "MoE": (triton_moe, (len(inputs[-1]), 2), ()),
        "attention": (triton_attention, (8, 4), (512,)),
    }[name]

    def run():
        kernel[grid](*tensors, *extra)
        return out

    return run


def pallas_add(a, b, out):
    tile = pl.ds(pl.program_id(0) * 1024, 1024)
    out[tile] = a[tile] + b[tile]


def pallas_softmax(x, out):
    out[pl.program_id(0)] = jax.nn.softmax(x[pl.program_id(0)])


def pallas_rms_norm(x, gain, out):
    row = x[pl.program_id(0)]
    out[pl.program_id(0)] = row * jax.lax.rsqrt((row * row).mean() + 1e-6) * gain[...]


def dot(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def pallas_matmul(a, b, out):
    rows, columns = (pl.ds(pl.program_id(axis) * 64, 64) for axis in (0, 1))

    def step(k, acc):
        return acc + dot(a[rows, pl.ds(k * 32, 32)], b[pl.ds(k * 32, 32), columns])

    out[rows, columns] = jax.lax.fori_loop(0, 32, step, jnp.zeros((64, 64))).astype(out.dtype)


def pallas_moe(x, weights, slots, owners, out):
    route, columns = slots[pl.ds(pl.program_id(0) * 32, 32)], pl.ds(pl.program_id(1) * 128, 128)
    acc, rows = jnp.zeros((32, 128)), x[...][route // 4]
    for k in (0, 128):
        acc += dot(
            rows[:, k : k + 128], weights[owners[pl.program_id(0)], columns, pl.ds(k, 128)].T
        )
    target = jnp.where(route >= 0, route, out.shape[0])
    out[:, columns] = out[:, columns].at[target].set(acc.astype(out.dtype), mode="drop")


def pallas_attention(q, k, v, out):
    m, head, lanes = pl.program_id(0), pl.program_id(1), jnp.arange(64)
    queries = q[head, pl.ds(m * 64, 64)]

    def step(n, state):
        peak, total, acc = state
        scores = dot(queries, k[head, pl.ds(n * 64, 64)].T) * 0.125
        scores = jnp.where(m * 64 + lanes[:, None] >= n * 64 + lanes, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        acc = acc * decay + dot(weights.astype(v.dtype), v[head, pl.ds(n * 64, 64)])
        return new_peak, total * decay + weights.sum(1, keepdims=True), acc

    start = jnp.full((64, 1), -jnp.inf), jnp.zeros((64, 1)), jnp.zeros((64, 64))
    _, total, acc = jax.lax.fori_loop(0, m + 1, step, start)
    out[head, pl.ds(m * 64, 64)] = (acc / total).astype(out.dtype)


def with_pallas(name, inputs, like):
    kernel, grid = {
        "add": (pallas_add, (like.size // 1024,)),
        "softmax": (pallas_softmax, like.shape[:1]),
        "RMS norm": (pallas_rms_norm, like.shape[:1]),
        "matmul": (pallas_matmul, (16, 16)),
        "MoE": (pallas_moe, (len(inputs[-1]), 2)),
        "attention": (pallas_attention, (8, 4)),
    }[name]
    shape = jax.ShapeDtypeStruct(like.shape, like.dtype)
    call = jax.jit(pl.pallas_call(kernel, shape, grid=grid, interpret=True))
    arrays = [jnp.asarray(array) for array in inputs]
    return lambda: call(*arrays).block_until_ready()
