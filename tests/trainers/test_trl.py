"""TrainerMixin on TRL's trainers, against those themselves on a model that is not parallel."""

import pytest
import torch
from hub_models import arguments, load, logged, with_sgd, write_model
from parity import whole
from runs import assert_same, launched, sequences

import epweave


def _texts(count):
    return [" ".join(map(str, ids.tolist()[: 3 + n % 4])) for n, ids in enumerate(sequences(count))]


def _lora():
    import peft

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets)


def _trainer(method, model, folder, ours=True, options=None, **settings):
    import datasets
    import trl

    from epweave.integrations.transformers import TrainerMixin

    datasets.disable_progress_bars()
    columns = {"text": _texts(40)}
    if method == "DPO":
        answers = {"chosen": _texts(41)[1:], "rejected": _texts(42)[2:]}
        columns = {"prompt": _texts(40)} | {k: [f" {t}" for t in v] for k, v in answers.items()}
    stock = getattr(trl, f"{method}Trainer")
    cls = type("Parallel", (TrainerMixin, stock), {}) if ours else stock
    args = arguments(folder, getattr(trl, f"{method}Config"), pad_to_multiple_of=None, **settings)
    data = datasets.Dataset.from_dict(columns)
    return with_sgd(cls(model, args=args, train_dataset=data, **options or {}))


def _with_adapter(start, folder):
    import peft

    return peft.PeftModel.from_pretrained(load(start), folder, is_trainable=True)


@launched()
def _resumed(folder, method, lora):
    start = write_model(folder / "start")
    before = load(start).state_dict()
    if lora:
        import peft

        torch.manual_seed(0)
        adapted = peft.get_peft_model(load(start), _lora())
        before = {key: value.clone() for key, value in adapted.state_dict().items()}

    def make(name, ours=True):
        options = {"peft_config": _lora()} if lora else {}
        options |= {"rebalance_every": 1} if name == "first" else {}
        settings = {"seed": 0, "gradient_checkpointing": True, "max_grad_norm": 0.1}
        return _trainer(method, start, folder / name, ours, options, **settings)

    stock = make("stock", ours=False)
    stock.train()
    make("first").train()
    trainer = make("second")
    trainer.train(str(folder / "first/checkpoint-2"))
    trainer.save_model(folder / "end")

    assert min(logged(stock, "grad_norm")) > stock.args.max_grad_norm
    assert logged(trainer, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-3)
    result = _with_adapter(start, folder / "end") if lora else load(folder / "end")
    assert_same(result.state_dict(), stock.model.state_dict(), before)
    assert (folder / "end/tokenizer.json").is_file()
    if getattr(stock, "ref_model", None) is not None:
        assert epweave.expert_parameters(trainer.ref_model)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_saving_resuming_and_finishing(two, tmp_path, method, lora):
    two.run(_resumed, tmp_path, method, lora)


@launched()
def _from_an_adapter(folder):
    """DPO then copies the adapter for its reference, so a checkpoint has two."""
    import peft
    import transformers

    start = write_model(folder / "start")
    config = _lora()
    config.init_lora_weights = False
    base = epweave.from_pretrained(transformers.AutoModelForCausalLM, start, progress=False)
    epweave.save_pretrained(peft.get_peft_model(base, config), folder / "adapter")

    def loaded():
        base = epweave.from_pretrained(transformers.AutoModelForCausalLM, start, progress=False)
        return peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)

    stock = _trainer("DPO", _with_adapter(start, folder / "adapter"), folder / "stock", ours=False)
    before = {key: value.clone() for key, value in stock.model.state_dict().items()}
    stock.train()
    _trainer("DPO", loaded(), folder / "first").train()
    trainer = _trainer("DPO", loaded(), folder / "second")
    trainer.train(str(folder / "first/checkpoint-2"))
    if state := epweave.full_state_dict(trainer.model):
        assert_same(state, stock.model.state_dict(), before)

    # A stock trainer takes a parallel model as it is.
    trained = []
    for model in (_with_adapter(start, folder / "adapter"), loaded()):
        before = {key: whole(value).clone() for key, value in model.state_dict().items()}
        _trainer("SFT", model, folder / f"stock-{len(trained)}", ours=False).train()
        trained.append({key: whole(value) for key, value in model.state_dict().items()})
    assert_same(trained[1], trained[0], before)


def test_dpo_from_an_adapter_that_is_loaded_after_sharding(two, tmp_path):
    two.run(_from_an_adapter, tmp_path)


@launched()
def _continuous_batching(folder):
    import datasets
    import trl

    from epweave.integrations.transformers import TrainerMixin

    start, answers = write_model(folder / "start"), {}
    room = {"num_blocks": 16, "block_size": 16, "max_batch_tokens": 64}
    args = {"use_transformers_continuous_batching": True, "num_generations": 2, "max_steps": 1}
    args |= {"transformers_continuous_batching_config": room, "save_strategy": "no"}
    for cls in (trl.GRPOTrainer, type("Parallel", (TrainerMixin, trl.GRPOTrainer), {})):

        def reward(completion_ids, seen=answers.setdefault(cls, []), **_):  # noqa: B008
            seen += completion_ids
            return [float(sum(ids)) for ids in completion_ids]

        config = arguments(folder, trl.GRPOConfig, **args)
        data = datasets.Dataset.from_dict({"prompt": _texts(8)})
        trainer = with_sgd(cls(start, reward, config, data))
        trainer.generation_config.max_new_tokens = 2 + 4 * torch.distributed.get_rank()
        trainer.train()
    stock, ours = answers.values()
    assert ours == stock
    return max(map(len, ours))


def test_grpo_with_continuous_batching_and_answers_of_different_lengths(two, tmp_path):
    assert two.run(_continuous_batching, tmp_path) == [2, 6]
