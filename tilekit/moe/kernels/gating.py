"""Top-k gating, and its gradient."""

import math

import cuda.tile as ct

from ...kernel import tile_kernel
from ..common.addressing import indices, load_floats, load_rows, store_rows
from ..common.chaining import follow_previous
from ..common.configs import GatingConfig

_FIRST, _NEVER = 2**31 - 1, -(2**31)
"""The keys of a NaN, which wins as in torch.topk, and of an expert that cannot be chosen."""


def _flip_negatives(bits: ct.Tile) -> ct.Tile:
    """Makes a float's bits an int of the same order, and back."""
    return ct.where(bits < 0, bits ^ _FIRST, bits)


def _tokens_and_logits(logits: ct.Array, config: GatingConfig) -> tuple[ct.Tile, ...]:
    token = indices(ct.bid(0) * config.tokens, config.tokens)
    live, expert = token < logits.shape[0], indices(0, config.expert_lanes)[None, :]
    values = load_rows(logits, token, live, 0, config.expert_lanes, config.experts)
    return (
        token,
        live,
        expert,
        ct.where(expert < config.experts, values.astype(ct.float32), -math.inf),
    )


def _softmax(chosen: ct.Tile, among: ct.Tile) -> ct.Tile:
    largest = ct.max(among, axis=1, keepdims=True)
    return ct.exp(chosen - largest) / ct.sum(ct.exp(among - largest), axis=1, keepdims=True)


def _sigmoid(x: ct.Tile) -> ct.Tile:
    return 1 / (1 + ct.exp(-x))


@tile_kernel(do_not_specialize=("logits", "ids", "weights"))
def choose_experts(
    logits: ct.Array, ids: ct.Array, weights: ct.Array, config: ct.Constant[GatingConfig]
) -> None:
    follow_previous()
    token, live, expert, values = _tokens_and_logits(logits, config)
    keys = _flip_negatives(ct.bitcast(ct.where(values == 0, 0.0, values), ct.int32))
    keys = ct.where(expert < config.experts, ct.where(ct.isnan(values), _FIRST, keys), _NEVER)
    lane = indices(0, config.choice_lanes)[None, :]
    chosen_ids = ct.zeros((config.tokens, config.choice_lanes), ct.int32)
    chosen = ct.full((config.tokens, config.choice_lanes), -math.inf, ct.float32)
    for choice in range(config.top_k):
        best = ct.max(keys, axis=1, keepdims=True)
        winner = ct.min(ct.where(keys == best, expert, config.experts), axis=1, keepdims=True)
        keys = ct.where(expert == winner, _NEVER, keys)
        chosen_ids = ct.where(lane == choice, winner, chosen_ids)
        chosen = ct.where(lane == choice, ct.bitcast(_flip_negatives(best), ct.float32), chosen)
    if config.scoring == "softmax":
        scores = _softmax(chosen, chosen if config.renormalize else values)
    elif config.renormalize:
        # By logarithms, since every chosen sigmoid may underflow.
        logarithms = ct.where(chosen > 0, 0.0, chosen) - ct.log(1 + ct.exp(-ct.abs(chosen)))
        scores = _softmax(logarithms, logarithms)
    else:
        scores = _sigmoid(chosen)
    store_rows(ids, token, live, 0, chosen_ids, config.top_k)
    store_rows(weights, token, live, 0, scores, config.top_k)


@tile_kernel(do_not_specialize=("logits", "ids", "weights", "upstream", "out"))
def logits_gradient(
    logits: ct.Array,
    ids: ct.Array,
    weights: ct.Array,
    upstream: ct.Array,
    out: ct.Array,
    config: ct.Constant[GatingConfig],
) -> None:
    token, live, expert, values = _tokens_and_logits(logits, config)
    shares = ct.zeros(values.shape, ct.float32)
    of_logarithms, was_chosen = ct.zeros(values.shape, ct.float32), ct.zeros(values.shape, ct.bool_)
    for choice in range(config.top_k):
        route = token * config.top_k + choice
        is_chosen = expert == ids.get_raw_memory().load_offset(route, mask=live)[:, None]
        weight = load_floats(weights, route, live)[:, None]
        shares, was_chosen = ct.where(is_chosen, weight, shares), was_chosen | is_chosen
        own = load_floats(upstream, route, live)[:, None] * weight
        of_logarithms = ct.where(is_chosen, own, of_logarithms)
    gradient = of_logarithms
    if config.renormalize or config.scoring == "softmax":
        shares = shares if config.renormalize else _softmax(values, values)
        gradient = gradient - shares * ct.sum(of_logarithms, axis=1, keepdims=True)
    if config.scoring == "sigmoid":
        gradient = ct.where(was_chosen, gradient * _sigmoid(-values), 0.0)
    store_rows(out, token, live, 0, gradient, config.experts)
