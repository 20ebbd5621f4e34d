"""Data-parallel scripts give the same results and files with the line as without it."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from scripts import adamw, batch, compare, experts, inner, loss, rank, sgd, train, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

SCRIPTS, UNDER_FSDP = {}, {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def also_under_fsdp(function):
    UNDER_FSDP[function.__name__] = function
    return script(function)


@script
def names_and_counts(run):
    model = run.model()
    return [(name, *p.shape, p.numel(), len(p)) for name, p in model.named_parameters()]


@also_under_fsdp
def clipping(run):
    model, norms = run.wrapped(), []

    def clip():
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        norms.append(nn.utils.clip_grad_norm_(experts(model), 0.01, torch.inf, foreach=False))
        nn.utils.clip_grad_value_(experts(model), 0.002)

    return weights(train(model, sgd(model), before_step=clip)), norms


@script
def only_the_experts_train(run):
    model = run.model().requires_grad_(False)
    for parameter in experts(model):
        parameter.requires_grad_()
    clip = functools.partial(nn.utils.clip_grad_norm_, experts(model), 0.01)
    return weights(train(run.wrap(model), sgd(model), before_step=clip))


@script
def hand_written_all_reduce(run):
    model = run.model()

    def reduce():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()

    return weights(train(model, sgd(model), before_step=reduce))


@script
def one_flat_all_reduce(run):
    model = run.model()

    def reduce():
        gradients = [parameter.grad for parameter in model.parameters()]
        flat = nn.utils.parameters_to_vector(gradients) / dist.get_world_size()
        dist.all_reduce(flat)
        for gradient, part in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(part.view_as(gradient))

    return weights(train(model, sgd(model), before_step=reduce))


@script
def assigned_gradients(run):
    model = run.model()
    optimizer, parameters = sgd(model), list(model.parameters())
    for step in range(2):
        gradients = torch.autograd.grad(loss(model, step), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous() / dist.get_world_size()
            dist.all_reduce(parameter.grad)
        optimizer.step()
    return weights(model)


class Lamb(torch.optim.Optimizer):
    """Scales each tensor's update by the ratio of two norms."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
            update = mean.lerp_(parameter.grad, 0.1) + 0.01 * parameter
            parameter.sub_(update, alpha=0.01 * float(parameter.norm() / update.norm()))


@script
def optimizers_that_see_whole_tensors(run):
    results = []
    for make in (
        torch.optim.Adafactor,
        functools.partial(torch.optim.Adafactor, foreach=True),
        Lamb,
    ):
        model = run.wrapped()
        optimizer = make(model.parameters())
        results += weights(train(model, optimizer)), optimizer.state_dict()["state"]
    return results


@script
def muon(run):
    model = run.wrapped()
    matrices = [parameter for parameter in experts(model) if parameter.dim() == 2]
    before = [matrix.detach().clone() for matrix in matrices]
    train(model, torch.optim.Muon(matrices), range(1))
    # It works in bfloat16, so only the size of each update is steady.
    return [((a - b).norm() / 0.01).round() for a, b in zip(matrices, before, strict=True)]


@script
def the_order_of_an_optimizers_state(run):
    train(model := run.wrapped(), optimizer := adamw(model), range(1))
    return list(optimizer.state_dict()["state"])


@script
def a_closure(run):
    model = run.wrapped()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    def closure():
        optimizer.zero_grad()
        (value := loss(model)).backward()
        dist.all_reduce(value := value.detach())
        return value

    optimizer.step(closure)
    return weights(model)


@also_under_fsdp
def fused_and_foreach(run):
    results = []
    for options in ({"fused": True}, {"foreach": True}):
        model = run.wrapped()
        results.append(weights(train(model, adamw(model, **options))))
    return results


@script
def penalties(run):
    model = run.wrapped()

    def penalty():
        # The second term differs between the ranks.
        own = (1 + rank()) * experts(model)[0].square().mean()
        return 0.05 * sum(parameter.norm() for parameter in model.parameters()) + own

    return weights(train(model, sgd(model), extra=penalty)), penalty()


@script
def a_gradient_scaler(run):
    model, scaler = run.wrapped(), torch.amp.GradScaler("cpu", 1024)
    optimizer = sgd(model)
    for step in range(3):
        scaler.scale(loss(model, step)).backward()
        if step == 1:
            experts(model)[-1].grad[-1] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights(model), scaler.get_scale()


@script
def moving_averages(run):
    before = run.plain()
    model = run.wrapped()
    after, optimizer = (
        AveragedModel(inner(model), multi_avg_fn=get_ema_multi_avg_fn(0.5)),
        sgd(model),
    )
    for step in range(2):
        train(model, optimizer, [step])
        after.update_parameters(model)
        for average, parameter in zip(before.parameters(), model.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.5)
    with torch.no_grad():
        return before(batch(9)), after(batch(9))


@script
def assigning_to_plain_tensors(run):
    plain, model = run.plain(), run.wrapped()
    for ours, theirs in zip(plain.parameters(), model.parameters(), strict=True):
        ours.data = (2 * theirs.data.t().t()) if theirs.dim() == 2 else theirs.data.clone()
    train(model, sgd(model))
    return weights(train(plain, sgd(plain)))


@script
def initialised_afterwards(run):
    model = run.model()
    torch.manual_seed(1)
    for parameter in model.parameters():
        fill = nn.init.xavier_uniform_ if parameter.dim() > 1 else nn.init.zeros_
        fill(parameter)
    experts(model)[0].data = torch.randn(experts(model)[0].shape) / 4
    return weights(train(run.wrap(model), sgd(model))), torch.rand(2)


@script
def rank_0_saves(run):
    model = run.wrapped()
    train(model, optimizer := adamw(model))
    if rank() == 0:
        halves = {key: value.half() for key, value in weights(model).items()}
        torch.save([weights(model), optimizer.state_dict(), halves], run.path)
        save_file(weights(model), run.path.with_suffix(".safetensors"))
    dist.barrier()
    state, moments, halves = torch.load(run.path, weights_only=True)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert all(halves[key].equal(value.half()) for key, value in state.items())
    model = run.wrapped()
    inner(model).load_state_dict(load_file(run.path.with_suffix(".safetensors")))
    (optimizer := adamw(model, fused=True)).load_state_dict(moments)
    return state, weights(train(model, optimizer, range(2, 4)))


@script
def rank_0_pickles_the_model(run):
    train(model := run.wrapped(), sgd(model))
    if rank() == 0:
        torch.save(inner(model), run.path)
    dist.barrier()
    assert b"epweave." not in run.path.read_bytes()
    loaded = torch.load(run.path, weights_only=False)
    return loaded(batch(9)), weights(train(run.wrap(run.line(loaded)), sgd(loaded)))


@script
def the_last_rank_logs_while_the_others_go_on(run):
    model, logged = run.wrapped(), []
    optimizer = sgd(model)

    def log():
        if rank() == dist.get_world_size() - 1:
            logged.extend((p.grad / p.abs().add(1)).std() for p in experts(model)[::3])

    return weights(train(model, optimizer, before_step=log)), logged


@script
def rank_0_keeps_the_best_weights(run):
    model = run.wrapped()
    train(model, optimizer := sgd(model))
    best = copy.deepcopy(weights(model)) if rank() == 0 else None
    train(model, optimizer)
    return best


@script
def rank_0_keeps_a_moving_average(run):
    model, seen = run.wrapped(), []
    optimizer = sgd(model)
    average = copy.deepcopy(inner(model)).requires_grad_(False) if rank() == 0 else None
    for step in range(2):
        train(model, optimizer, [step])
        if average is not None:
            with torch.no_grad():
                torch._foreach_lerp_([*average.parameters()], [*model.parameters()], 0.5)
                seen.append(average(batch(9)))
    train(model, optimizer, [2])
    with torch.no_grad():  # On rank 0, this is the second copy.
        return seen, copy.deepcopy(inner(model))(batch(8))


@script
def rank_0_saves_in_a_thread(run):
    train(model := run.wrapped(), optimizer := sgd(model))
    with ThreadPoolExecutor() as pool:
        if rank() == 0:
            state = {key: value.to("cpu", copy=True) for key, value in weights(model).items()}
            pool.submit(torch.save, state, run.path)
        train(model, optimizer)
    dist.barrier()
    return torch.load(run.path)


@script
def rank_0_evaluates(run):
    model, seen = run.wrapped(), []
    optimizer = sgd(model)
    for step, waits in enumerate((False, True, False)):
        if rank() == 0:
            with torch.no_grad():
                seen += [inner(model).eval()(batch(20 + n)) for n in range(2)]
            model.train()
        if waits:
            dist.barrier()
        train(model, optimizer, [step])
    return seen, weights(model)


@script
def a_checkpoint_from_without_the_line(run):
    plain = run.wrap(run.plain())
    train(plain, optimizer := adamw(plain, fused=True))
    model = run.wrapped()
    model.load_state_dict(plain.state_dict())
    (resumed := adamw(model, fused=True)).load_state_dict(optimizer.state_dict())
    return weights(train(model, resumed, range(2, 4)))


@also_under_fsdp
def stock_distributed_checkpoint(run):
    model = run.wrapped()
    train(model, optimizer := adamw(model))
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=run.path)
    dcp.load({0: (stored := run.plain().state_dict())}, checkpoint_id=run.path)
    model = run.wrapped()
    state, moments = get_state_dict(model, optimizer := adamw(model))
    dcp.load({0: state, 1: moments}, checkpoint_id=run.path)
    set_state_dict(model, optimizer, model_state_dict=state, optim_state_dict=moments)
    return stored, weights(train(model, optimizer, range(2, 4)))


@script
def other_weights_for_one_call(run):
    other = {name: value.cos() / 4 for name, value in run.plain().state_dict().items()}
    with torch.no_grad():
        return torch.func.functional_call(run.model(), other, batch(0))


@script
def buffers(run):
    def count(model, args):
        model.seen += args[0].sum()
        model.own += args[0].sum()

    def counting():
        model = run.plain()
        model.register_buffer("seen", torch.full((), float(rank())))
        model.register_buffer("own", torch.full((), float(rank())))
        model.register_forward_pre_hook(count)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["own"])
        return run.line(model)

    model, alone = run.wrap(counting()), counting()
    alone(batch(0))
    return weights(train(model, sgd(model))), alone.seen


@pytest.mark.parametrize("name", SCRIPTS)
def test_on_two_ranks(two_ranks, rewritten_fixtures, tmp_path, name):
    two_ranks.run(compare, rewritten_fixtures, SCRIPTS[name], ["even", "scattered"], tmp_path)


@pytest.mark.parametrize("name", ["rank_0_evaluates", "penalties", "moving_averages"])
def test_where_the_block_gathers(two_ranks, rewritten_fixtures, tmp_path, name):
    two_ranks.run(compare, rewritten_fixtures, SCRIPTS[name], ["gathered"], tmp_path)


@pytest.mark.parametrize("name", SCRIPTS)
def test_with_replicas(four_ranks, rewritten_fixtures, tmp_path, name):
    four_ranks.run(compare, rewritten_fixtures, SCRIPTS[name], ["even"], tmp_path)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="epweave.fully_shard needs torch 2.13")
@pytest.mark.parametrize("name", UNDER_FSDP)
def test_under_fully_shard(any_ranks, rewritten_fixtures, tmp_path, name):
    any_ranks.run(compare, rewritten_fixtures, SCRIPTS[name], ["fsdp"], tmp_path)
