"""A layer's experts, each of which computes only the tokens that chose it.

A *choice* is one of a token's PER_TOKEN experts, numbered `token * PER_TOKEN + rank`. `route` makes the choices,
`group` orders them by expert, `project` runs for the gate and up projections and again for the down projection, and
`combine` adds up each token's results. The grids follow from the count of tokens alone, and each program reads on the
device how many choices its expert has, so one captured launch serves any routing. No sum is atomic, so runs repeat.
"""

import triton
import triton.language as tl

from hwspec.workers.cuda.kernels.arithmetic import dot, rounded


@triton.jit
def route(
    chosen: tl.tensor,
    weights: tl.tensor,
    router_logits: tl.tensor,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Grid: (tokens,). Writes each choice's expert and weight. The lower expert wins a tie.

    A token with a NaN logit, as padding has, chooses the expert COUNT, which does not exist. Its weights are NaN.
    """
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, LANES)
    logits = tl.load(router_logits + token * COUNT + expert, expert < COUNT, other=float("-inf")).to(tl.float32)
    is_nan = tl.max((logits != logits).to(tl.int32), 0) > 0
    logits = tl.where(is_nan, 0.0, logits)

    ranks = tl.full([LANES], PER_TOKEN, tl.int32)
    for rank in range(PER_TOKEN):
        is_left = ranks == PER_TOKEN
        best = tl.max(tl.where(is_left, logits, float("-inf")), 0)
        winner = tl.min(tl.where(is_left & (logits == best), expert, LANES), 0)
        ranks = tl.where(expert == winner, rank, ranks)

    is_chosen = ranks < PER_TOKEN
    shares = tl.exp(logits - tl.max(logits, 0))
    if RENORMALIZE:
        shares = tl.where(is_chosen, shares, 0.0)
    choice = token * PER_TOKEN + ranks
    tl.store(chosen + choice, tl.where(is_nan, COUNT, expert), is_chosen)
    tl.store(weights + choice, tl.where(is_nan, float("nan"), shares / tl.sum(shares, 0)), is_chosen)


@triton.jit(do_not_specialize=["num_choices"])
def group(order: tl.tensor, spans: tl.tensor, chosen: tl.tensor, num_choices: tl.tensor, LANES: tl.constexpr) -> None:
    """Grid: (experts,). Lists the choices by expert in `order`, and each expert's start and end there in `spans`."""
    expert = tl.program_id(0)
    start = 0
    for first in range(0, num_choices, LANES):
        choice = first + tl.arange(0, LANES)
        start += tl.sum((tl.load(chosen + choice, choice < num_choices, other=expert) < expert).to(tl.int32), 0)
    end = start
    for first in range(0, num_choices, LANES):
        choice = first + tl.arange(0, LANES)
        is_own = tl.load(chosen + choice, choice < num_choices, other=-1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, choice, is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(spans + 2 * expert, start)
    tl.store(spans + 2 * expert + 1, end)


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT is None:
        result = gate * tl.sigmoid(gate) * up
    else:  # Triton's minimum and maximum would turn NaN into the limit.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(gate * ALPHA) * (up + 1)
    return result


@triton.jit
def project(
    out: tl.tensor,
    x: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: (parts of a row of `out`, experts). Multiplies each choice's row of `x` by its expert's matrix.

    `out` has a row for each choice, and so has `x`, or one for each token. A GATED matrix has OUTPUTS rows of the gate
    and then as many of the up projection, and `out` gets their activation. An expert with no choice reads no weight.
    """
    expert = tl.program_id(1).to(tl.int64)
    start = tl.load(spans + 2 * expert)
    end = tl.load(spans + 2 * expert + 1)
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    in_row = column < OUTPUTS
    matrix_row = expert * (2 * OUTPUTS if GATED else OUTPUTS) + column
    for first in range(start, end, ROWS):
        place = (first + tl.arange(0, ROWS))[:, None]
        live = place < end
        choice = tl.load(order + place, live, other=0).to(tl.int64)
        result = tl.zeros([ROWS, COLUMNS], tl.float32)
        up = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(0, INPUTS, DEPTH):
            depth = step + tl.arange(0, DEPTH)
            at = x + choice // CHOICES_PER_ROW * INPUTS + depth[None, :]
            inputs = tl.load(at, live & (depth < INPUTS)[None, :], other=0.0)
            inside = (depth < INPUTS)[:, None] & in_row
            result += dot(inputs, tl.load(matrices + matrix_row * INPUTS + depth[:, None], inside, other=0.0))
            if GATED:
                up += dot(
                    inputs, tl.load(matrices + (matrix_row + OUTPUTS) * INPUTS + depth[:, None], inside, other=0.0)
                )
        if biases is not None:
            result += tl.load(biases + matrix_row, in_row, other=0.0).to(tl.float32)
            if GATED:
                up += tl.load(biases + matrix_row + OUTPUTS, in_row, other=0.0).to(tl.float32)
        if GATED:
            result = _activate(rounded(result, out), rounded(up, out), ALPHA, LIMIT)
        tl.store(out + choice * OUTPUTS + column, result, live & in_row)


@triton.jit
def combine(
    out: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    PER_TOKEN: tl.constexpr,
) -> None:
    """Grid: (tokens, parts of a row). The weighted sum of the results of a token's choices."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = column < WIDTH
    total = tl.zeros([LANES], tl.float32)
    for rank in range(PER_TOKEN):
        choice = token * PER_TOKEN + rank
        total += tl.load(weights + choice) * tl.load(results + choice * WIDTH + column, inside, other=0.0).to(
            tl.float32
        )
    tl.store(out + token * WIDTH + column, total, inside)


@triton.jit
def add_gated(x: tl.tensor, shared: tl.tensor, gates: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    """Grid: (tokens, parts of a row). Adds the shared expert's result, times the sigmoid of its gate, into `x`."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = column < WIDTH
    at = token * WIDTH + column
    gated = tl.sigmoid(tl.load(gates + token).to(tl.float32)) * tl.load(shared + at, inside, other=0.0).to(tl.float32)
    tl.store(x + at, tl.load(x + at, inside, other=0.0).to(tl.float32) + gated, inside)
