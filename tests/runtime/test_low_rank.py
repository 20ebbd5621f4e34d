"""LoRA's factors on the rows, against PEFT's merged weights on one process."""

import pytest
import torch
from parity import assert_close, assert_matches_one_process, by_hand, tokens
from test_exchange import Operations
from test_lending import favour, loans_made
from torch.nn import functional

from epweave._sharding.low_rank import LowRank

stacked = by_hand("stacked_calls")


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: x @ w[1],
        lambda w, x: functional.linear(x, w[torch.tensor(2)].T, bias=x[0, :4]),
        lambda w, x: torch.bmm(x[:, None], w[torch.tensor([0, 2, 2, 1, 0])]),
        lambda w, x: torch.bmm(w.mT[torch.tensor([0, 2, 2, 1, 0])], x[..., None]),
        lambda w, x: functional.grouped_mm(x, w, offs=torch.tensor([2, 2, 5], dtype=torch.int32)),
        lambda w, x: w.to(torch.float64)[0].t() @ x.double().T,
        lambda w, x: torch.einsum("th,ehf->tef", x, w),
        lambda w, x: x @ (2 * w[0, :, :2] + w.abs().sum()) / w.shape[1],
        lambda w, x: (w.transpose(0, 1) * 2 - (-w).sum()).sum() + w[0] @ x[0, :4],
    ],
)
def test_any_use_gives_what_the_sum_would(use):
    torch.manual_seed(0)
    base, x = torch.randn(3, 8, 4), torch.randn(5, 8)
    left, right = (torch.randn(shape, requires_grad=True) for shape in ((3, 8, 3), (3, 3, 4)))
    ours, theirs = use(LowRank.of(base, left, right, 0.5), x), use(base + left @ right / 2, x)
    assert_close(ours, theirs, "result")
    gradients = (torch.autograd.grad(y.square().sum(), [left, right]) for y in (ours, theirs))
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected, "gradient")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight.T, ctx.x.T @ grad if ctx.needs_input_grad[1] else None


class OwnKernel(stacked.Plain):
    def one(self, e, rows):
        return torch.tanh(_Product.apply(rows, self.up[e])) @ self.down[e]


def _adapted(experts, is_on_rows, hot=()):
    import peft

    torch.manual_seed(0)
    settings = {"r": 3, "target_modules": [], "init_lora_weights": False}
    config = peft.LoraConfig(target_parameters=["experts.up", "experts.down"], **settings)
    model = peft.inject_adapter_in_model(config, favour(stacked.Block(experts()), *hot))
    model.experts.arguments = model.experts.get_base_layer().arguments

    def run(model, rank):  # Two calls in one backward pass, with no gradient for their input.
        return [model(tokens(rank, 2, length, 12)) for length in (20, 21)]

    model, _ = assert_matches_one_process(model, run)
    with Operations() as seen:
        run(model, 0)
    assert ("baddbmm" not in seen.names) == is_on_rows  # That is how PEFT merges.


def _lent_with_its_adapter():
    with loans_made() as made:
        _adapted(stacked.Plain, True, hot=(0, 1))
    assert made


@pytest.mark.parametrize(("experts", "is_on_rows"), [(stacked.Plain, True), (OwnKernel, False)])
def test_only_where_the_probe_agrees(two_ranks, experts, is_on_rows):
    two_ranks.run(_adapted, experts, is_on_rows)


def test_a_lent_expert_takes_its_factors_along(two_ranks):
    two_ranks.run(_lent_with_its_adapter)
