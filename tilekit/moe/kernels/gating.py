"""Top-k gating, and its gradient."""

import math

import cuda.tile as ct

from ...kernel import tile_kernel
from ..common.addressing import indices, load_floats, store_rows
from ..common.chaining import follow_previous
from ..common.configs import GatingConfig

_FIRST, _NEVER = 2**31 - 1, -(2**31)
"""The keys of a NaN, which wins as in torch.topk, and of an expert that cannot be chosen."""
_EXPONENTIAL = -20.0
"""Below this, softplus is exp in float32."""
_MOST_RANKED_AT_ONCE = 16


def _flip_negatives(bits: ct.Tile) -> ct.Tile:
    """Makes a float's bits an int of the same order, and back."""
    return ct.where(bits < 0, bits ^ _FIRST, bits)


def _keys_of(values: ct.Tile) -> ct.Tile:
    keys = _flip_negatives(ct.bitcast(ct.where(values == 0, 0.0, values), ct.int32))
    return ct.where(ct.isnan(values), _FIRST, keys)


def _values_of(keys: ct.Tile) -> ct.Tile:
    return ct.bitcast(_flip_negatives(keys), ct.float32)


def _tokens_and_logits(logits: ct.Array, config: GatingConfig) -> tuple[ct.Tile, ...]:
    """A lane that has no expert has the id `experts`, and a logit of minus infinity."""
    token, lane = indices(ct.bid(0) * config.tokens, config.tokens), indices(0, config.expert_lanes)
    SIZE, RUN = config.experts // config.groups, config.expert_lanes // config.group_lanes
    live, expert = token < logits.shape[0], lane if SIZE == RUN else lane // RUN * SIZE + lane % RUN
    exists = ((lane % RUN < SIZE) & (expert < config.experts))[None, :]
    offsets = (token * config.experts)[:, None] + expert[None, :]
    values = ct.where(exists, load_floats(logits, offsets, live[:, None] & exists), -math.inf)
    return token, live, ct.where(exists, expert[None, :], config.experts), values


def _softmax(chosen: ct.Tile, among: ct.Tile) -> ct.Tile:
    largest = ct.max(among, axis=1, keepdims=True)
    return ct.exp(chosen - largest) / ct.sum(ct.exp(among - largest), axis=1, keepdims=True)


def _sigmoid(x: ct.Tile) -> ct.Tile:
    return 1 / (1 + ct.exp(-x))


def _softplus(x: ct.Tile) -> ct.Tile:
    small = ct.exp(-ct.abs(x))
    # This is log(1 + small), with the rounding of that sum made up for.
    rest = ct.where(1 + small == 1, small, ct.log(1 + small) * (small / (1 + small - 1)))
    return ct.where(x > 0, x, 0.0) + rest


def _scores(x: ct.Tile, among: ct.Tile, scoring: str) -> ct.Tile:
    if scoring == "sqrtsoftplus":
        return ct.where(x < _EXPONENTIAL, ct.exp(x / 2), ct.sqrt(_softplus(x)))
    return _softmax(x, among) if scoring == "softmax" else _sigmoid(x)


def _logarithms_of_scores(x: ct.Tile, scoring: str) -> ct.Tile:
    """Up to a term that a token's experts share."""
    if scoring == "sqrtsoftplus":
        return ct.where(x < _EXPONENTIAL, x, ct.log(_softplus(x))) / 2
    return x if scoring == "softmax" else ct.where(x > 0, 0.0, x) - ct.log(1 + ct.exp(-ct.abs(x)))


def _take_best(keys: ct.Tile, ids: ct.Tile, axis: int) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
    """The largest key, the lowest id that has it, and the keys without that one."""
    best = ct.max(keys, axis=axis, keepdims=True)
    winner = ct.min(ct.where(keys == best, ids, _FIRST), axis=axis, keepdims=True)
    return best, winner, ct.where(ids == winner, _NEVER, keys)


def _in_best_groups(keys: ct.Tile, by_best_two: bool, config: GatingConfig) -> ct.Tile:
    TOKENS, GROUPS = config.tokens, config.group_lanes
    runs, group = keys.reshape((TOKENS, GROUPS, -1)), indices(0, GROUPS)[None, :, None]
    ranks, _, others = _take_best(runs, indices(0, runs.shape[2])[None, None, :], 2)
    if by_best_two and config.experts > config.groups:
        ranks = _keys_of(_values_of(ranks) + _values_of(ct.max(others, axis=2, keepdims=True)))
    ranks = ct.where(group < config.groups, ranks, _NEVER)
    if GROUPS <= _MOST_RANKED_AT_ONCE:
        theirs, earlier = ranks.reshape((TOKENS, 1, GROUPS)), indices(0, GROUPS) < group
        ahead = ct.where(earlier, theirs >= ranks, theirs > ranks).astype(ct.int32)
        is_kept = ct.sum(ahead, axis=2, keepdims=True) < config.top_groups
    else:
        for _turn in range(config.top_groups):
            ranks = _take_best(ranks, group, 1)[2]
        is_kept = ranks == _NEVER
    return ct.where(is_kept, runs, _NEVER).reshape(keys.shape)


@tile_kernel(do_not_specialize=("logits", "bias", "ids", "weights"))
def choose_experts(
    logits: ct.Array,
    ids: ct.Array,
    weights: ct.Array,
    bias: ct.Array | None,
    config: ct.Constant[GatingConfig],
) -> None:
    follow_previous()
    token, live, expert, values = _tokens_and_logits(logits, config)
    exists, ranked = expert < config.experts, values  # every score grows with its logit
    if bias is not None:
        ranked = _scores(values, values, config.scoring) + load_floats(bias, expert, exists)
    keys = ct.where(exists, _keys_of(ranked), _NEVER)
    if config.top_groups < config.groups:
        keys = _in_best_groups(keys, bias is not None, config)
    lane = indices(0, config.choice_lanes)[None, :]
    chosen_ids = ct.zeros((config.tokens, config.choice_lanes), ct.int32)
    chosen = ct.full((config.tokens, config.choice_lanes), -math.inf, ct.float32)
    for choice in range(config.top_k):
        best, winner, keys = _take_best(keys, expert, 1)
        chosen_ids = ct.where(lane == choice, winner, chosen_ids)
        chosen = ct.where(lane == choice, _values_of(best), chosen)
    if bias is not None:
        own = load_floats(logits, (token * config.experts)[:, None] + chosen_ids, live[:, None])
        chosen = ct.where(lane < config.top_k, own, -math.inf)
    if config.renormalize:  # by logarithms, since every chosen score may underflow
        logarithms = _logarithms_of_scores(chosen, config.scoring)
        scores = _softmax(logarithms, logarithms)
    else:
        scores = _scores(chosen, values, config.scoring)
    store_rows(ids, token, live, 0, chosen_ids, config.top_k)
    store_rows(weights, token, live, 0, scores * config.scale, config.top_k)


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
        shares = shares / config.scale if config.renormalize else _softmax(values, values)
        gradient = gradient - shares * ct.sum(of_logarithms, axis=1, keepdims=True)
    if config.scoring == "sigmoid":
        gradient = ct.where(was_chosen, gradient * _sigmoid(-values), 0.0)
    elif config.scoring == "sqrtsoftplus":
        slope = ct.where(values < _EXPONENTIAL, 1.0, _sigmoid(values) / _softplus(values)) / 2
        gradient = ct.where(was_chosen, gradient * slope, 0.0)
    store_rows(out, token, live, 0, gradient, config.experts)
