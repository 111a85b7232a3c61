"""QK-norm, rotary embedding and the KV cache write, in one pass over the QKV product."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels import few_cpu, runtime
from hotloop.kernels.operands import FP8, FP8_MAX, Norm
from hotloop.kernels.runtime import await_previous, tl, triton


class HeadTransform(NamedTuple):
    """What happens to each query and key head before attention."""

    cos_sin: Tensor | None = None
    """float32 [positions, turned]: the cosines, then the sines.

    The first `turned` channels of a head are rotated, and the halves of those are paired.
    """
    query_norm: Norm | None = None
    key_norm: Norm | None = None


def rope_and_cache(
    qkv: Tensor, cache: Tensor, positions: Tensor, slots: Tensor, transform: HeadTransform
) -> Tensor:
    """Write keys and values to the cache, and return the queries [tokens, heads, head_size].

    qkv: [tokens, (heads + 2 * kv_heads) * head_size]; the queries are transformed in place.
    cache: [blocks, 2, kv_heads, block_size, head_size].
    positions, slots: [tokens]. A slot is block * block_size + offset, or -1 for padding.
    """
    version = rope_and_cache_triton if runtime.target_of(qkv.device) else rope_and_cache_torch
    if version is rope_and_cache_torch and few_cpu.suits(qkv) and cache.dtype == qkv.dtype:
        version = _rope_and_cache_few
    heads = qkv.view(qkv.shape[0], -1, cache.shape[4])
    version(heads, cache, positions, slots, transform)
    return heads[:, : heads.shape[1] - 2 * cache.shape[2]]


def rope_queries(queries: Tensor, positions: Tensor, transform: HeadTransform) -> None:
    """In place, for a layer without keys. queries: [tokens, heads, head_size], contiguous."""
    version = rope_and_cache_triton if runtime.target_of(queries.device) else rope_and_cache_torch
    version(queries, None, positions, positions, transform._replace(key_norm=transform.query_norm))


def rope_and_cache_torch(
    heads: Tensor, cache: Tensor | None, positions: Tensor, slots: Tensor, transform: HeadTransform
) -> None:
    kv_heads, block_size, size = (0, 1, heads.shape[2]) if cache is None else cache.shape[2:]
    num_queries = heads.shape[1] - 2 * kv_heads
    x = heads[:, : num_queries + kv_heads].float()
    if transform.query_norm and transform.key_norm:
        _normalize_heads(x, num_queries, transform.query_norm, transform.key_norm)
    if transform.cos_sin is not None:
        cos, sin = transform.cos_sin.index_select(0, positions)[:, None].chunk(2, dim=2)
        low, high = x[:, :, : transform.cos_sin.shape[1]].chunk(2, dim=2)
        turned = low * sin
        low.mul_(cos).addcmul_(high, sin, value=-1)
        torch.addcmul(turned, high, cos, out=high)
    if heads.dtype != torch.float32:  # or else x is a view, and was changed in place
        heads[:, : num_queries + kv_heads] = x
    if cache is None:
        return

    entries = heads[:, num_queries:].view(-1, 2, kv_heads, size)
    if cache.dtype == FP8:
        entries = entries.clamp(-FP8_MAX, FP8_MAX)
    if slots[-1].item() < 0:  # padding comes last
        entries, slots = entries[slots >= 0], slots[slots >= 0]
    cache[slots // block_size, :, :, slots % block_size] = entries.to(cache.dtype)


def _normalize_heads(x: Tensor, num_queries: int, query_norm: Norm, key_norm: Norm) -> None:
    x *= x.square().mean(2, keepdim=True).add_(query_norm.eps).rsqrt_()
    x[:, :num_queries] *= query_norm.factor
    x[:, num_queries:] *= key_norm.factor


@few_cpu.quietly
def _rope_and_cache_few(
    heads: Tensor, cache: Tensor | None, positions: Tensor, slots: Tensor, transform: HeadTransform
) -> None:
    assert cache is not None
    cos_sin, query_norm, key_norm = transform
    count = heads.shape[1] - cache.shape[2]
    if query_norm and key_norm:
        _normalize_heads(heads[:, :count], count - cache.shape[2], query_norm, key_norm)
    x = heads.numpy()
    if cos_sin is not None:
        few_cpu.Rotation.at(cos_sin, positions)(x[:, :count])
    few_cpu.CacheWrite.at(slots, cache.shape[3])(x, cache.numpy())


def rope_and_cache_triton(
    heads: Tensor, cache: Tensor | None, positions: Tensor, slots: Tensor, transform: HeadTransform
) -> None:
    kv_heads, block_size, size = (0, 1, heads.shape[2]) if cache is None else cache.shape[2:]
    cos_sin, query_norm, key_norm = transform
    num_queries = heads.shape[1] - 2 * kv_heads
    runtime.launch(
        _rope_and_cache,
        (heads.shape[0],),
        *(heads, cache, positions, slots, cos_sin),
        *((query_norm.gain, key_norm.gain) if query_norm and key_norm else (None, None)),
        query_norm.eps if query_norm else 0.0,
        HEADS=num_queries,
        KV_HEADS=kv_heads,
        SIZE=size,
        BLOCK_SIZE=block_size,
        TURNED=size if cos_sin is None else cos_sin.shape[1],
        SHIFTED=bool(query_norm and query_norm.shifted),
        LARGEST=FP8_MAX if cache is not None and cache.dtype == FP8 else 0.0,
        TILE_Q=runtime.power_of_two(num_queries),
        TILE_KV=runtime.power_of_two(kv_heads),
        TILE_HALF=runtime.power_of_two(size // 2),
    )


@triton.jit
def _load_halves(at: tl.tensor, inside: tl.tensor, gap: tl.tensor) -> tuple[tl.tensor, ...]:
    low = tl.load(at, inside, 0.0).to(tl.float32)
    high = tl.load(at + gap, inside, 0.0).to(tl.float32)
    return low, high


@triton.jit
def _store_halves(
    at: tl.tensor, low: tl.tensor, high: tl.tensor, inside: tl.tensor, gap: tl.tensor,
    LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    if LARGEST > 0:
        low, high = tl.clamp(low, -LARGEST, LARGEST), tl.clamp(high, -LARGEST, LARGEST)
    tl.store(at, low.to(at.dtype.element_ty), inside)
    tl.store(at + gap, high.to(at.dtype.element_ty), inside)


@triton.jit
def _normalize(
    low: tl.tensor, high: tl.tensor, gain_low: tl.tensor, gain_high: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
    return low * factor * gain_low, high * factor * gain_high


@triton.jit
def _rope_and_cache(
    qkv: tl.tensor, cache: tl.tensor, positions: tl.tensor, slots: tl.tensor, cos_sin: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    LARGEST: tl.constexpr, TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, TILE_HALF: tl.constexpr,
    TURNED: tl.constexpr, SHIFTED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, TILE_HALF)[None, :]
    query_head = tl.arange(0, TILE_Q)[:, None]
    kv_head = tl.arange(0, TILE_KV)[:, None]
    in_half = d < SIZE // 2
    in_q, in_kv = in_half & (query_head < HEADS), in_half & (kv_head < KV_HEADS)
    slot = tl.load(slots + token).to(tl.int64)
    if TURNED < SIZE:  # the channels that do not turn are paired among themselves, at angle 0
        turns = d < TURNED // 2
        gap = tl.where(turns, TURNED // 2, (SIZE - TURNED) // 2)
        d = tl.where(turns, d, d + TURNED // 2)
    else:
        turns, gap = in_half, SIZE // 2
    if cos_sin is not None:
        position = tl.load(positions + token).to(tl.int64)
        cos, sin = _load_halves(cos_sin + position * TURNED + d, turns, gap)
        if TURNED < SIZE:
            cos = tl.where(turns, cos, 1.0)
    if query_gain is not None:
        q_gain_low, q_gain_high = _load_halves(query_gain + d, in_half, gap)
        k_gain_low, k_gain_high = _load_halves(key_gain + d, in_half, gap)
        if SHIFTED:
            q_gain_low, q_gain_high = q_gain_low + 1, q_gain_high + 1
            k_gain_low, k_gain_high = k_gain_low + 1, k_gain_high + 1
    await_previous(PDL)

    first = qkv + token * (HEADS + 2 * KV_HEADS) * SIZE + d
    q_low, q_high = _load_halves(first + query_head * SIZE, in_q, gap)
    k_low, k_high = _load_halves(first + (HEADS + kv_head) * SIZE, in_kv, gap)
    v_low, v_high = _load_halves(first + (HEADS + KV_HEADS + kv_head) * SIZE, in_kv, gap)
    if query_gain is not None:
        q_low, q_high = _normalize(q_low, q_high, q_gain_low, q_gain_high, eps, SIZE)
        k_low, k_high = _normalize(k_low, k_high, k_gain_low, k_gain_high, eps, SIZE)
    if cos_sin is not None:
        q_low, q_high = q_low * cos - q_high * sin, q_high * cos + q_low * sin
        k_low, k_high = k_low * cos - k_high * sin, k_high * cos + k_low * sin
    if cos_sin is not None or query_gain is not None:
        # Small tiles are held by several threads at once: all must have read before any writes.
        tl.debug_barrier()
        _store_halves(first + query_head * SIZE, q_low, q_high, in_q, gap, 0.0)

    if cache is not None:
        page = slot // BLOCK_SIZE * 2 * KV_HEADS + kv_head
        keys = cache + (page * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE + d
        values = keys + KV_HEADS * BLOCK_SIZE * SIZE
        if slot >= 0:
            _store_halves(keys, k_low, k_high, in_kv, gap, LARGEST)
            _store_halves(values, v_low, v_high, in_kv, gap, LARGEST)
