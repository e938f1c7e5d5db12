"""An EAGLE head's initial weights, fitted by least squares so that even a short run gives useful drafts."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from hwspec.models.spec import ModelSpec
from hwspec.training.model import Pack

MLP_WIDTH = 2  # times the hidden size
SCALES = ("state_scale", "final_scale")  # not trained: they normalize each channel to unit RMS
_ROWS_PER_INPUT = 32  # more would hardly change the fit
_RIDGE = 0.03
_OWN_SCORE = 24.0  # the initial attention score of a token with itself


def first_weights(packs: Iterable[Pack], spec: ModelSpec, seed: int, go_on: Callable[[], bool]) -> dict[str, Tensor]:
    """The best linear prediction of the target's next final hidden state, from its previous states and the token.

    The states enter through `fc`. The token can only enter through attention, so the first query head of each group
    starts by attending to its own token. The other attention heads and the MLP start with little or no effect on the
    output.
    """
    hidden, dim, groups = spec.hidden_size, spec.head_dim, spec.num_kv_heads
    gram, cross, final_scale, count = _moments(packs, spec, go_on)
    scale = gram.diagonal().clamp(min=1e-12).rsqrt()
    scale[3 * hidden :] = 1  # the tokens are normed already
    gram.mul_(scale).mul_(scale[:, None])
    cross *= scale[:, None] / final_scale
    gram.diagonal().add_(_RIDGE + 0.25 * len(gram) / count)
    fit = torch.linalg.solve(gram, cross)
    fc, from_token = fit.T.split(3 * hidden, dim=1)

    # Values are narrower than the state, so they carry the directions in which the token matters most.
    variances, directions = torch.linalg.eigh(from_token @ gram[3 * hidden :, 3 * hidden :] @ from_token.T)
    directions, variances = (functional.pad(x.flip(-1), (0, groups * dim - hidden)) for x in (directions, variances))
    gain = variances.clamp(min=0.01).sqrt()
    values = (directions / gain).T @ from_token
    out = fit.new_zeros(hidden, groups, spec.num_heads // groups, dim)
    out[:, :, 0] = (directions * gain).view(hidden, groups, dim)

    generator = torch.Generator().manual_seed(seed % 2**63)

    def random(outputs: int, inputs: int) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator).to(fit.device) * inputs**-0.5

    keys = torch.nn.init.orthogonal_(torch.empty(groups * dim, hidden), generator=generator).to(fit.device)
    keys = functional.normalize(keys, dim=1) * (_OWN_SCORE * dim**-0.5) ** 0.5
    queries = 0.3 * random(spec.num_heads * dim, 2 * hidden).view(groups, -1, dim, 2 * hidden)
    queries[:, 0] = functional.pad(keys, (0, hidden)).view(groups, dim, -1)

    return {name: fit.new_ones(hidden) for name in ("token_norm", "state_norm", "mlp_norm")} | {
        "state_scale": scale[: 3 * hidden],
        "final_scale": final_scale,
        "fc": fc.contiguous(),
        "q": queries.flatten(0, 2),
        "kv": functional.pad(torch.cat((keys, values)), (0, hidden)) + 0.03 * random(2 * groups * dim, 2 * hidden),
        "o": out.flatten(1),
        "gate_up": random(2 * MLP_WIDTH * hidden, hidden),
        "down": 0.1 * random(hidden, MLP_WIDTH * hidden),
        # A least-squares prediction has a smaller RMS than its target.
        "norm": fit.new_ones(hidden) * ((fit * cross).sum() / hidden).sqrt(),
    }


def _moments(packs: Iterable[Pack], spec: ModelSpec, go_on: Callable[[], bool]) -> tuple[Tensor, Tensor, Tensor, int]:
    """The means of input times input and of input times final state, each final channel's RMS, and the row count."""
    hidden, count = spec.hidden_size, 0
    for pack in packs:
        tokens = functional.rms_norm(pack.embeddings, (hidden,), eps=spec.norm_eps)
        rows = torch.cat((pack.states, tokens, pack.finals), dim=1)[pack.written]
        if not count:
            products, squares = rows.new_zeros(4 * hidden, 5 * hidden), rows.new_zeros(hidden)
        products.addmm_(rows[:, :-hidden].T, rows)
        squares += rows[:, -hidden:].square().sum(0)
        count += len(rows)
        if count >= _ROWS_PER_INPUT * len(products) or not go_on():
            break
    gram, cross = products.div_(count).split(4 * hidden, dim=1)
    return gram, cross, (squares / count).sqrt().clamp(min=1e-6), count
