"""Scripts as new users write them. The other tests of training take each kind further."""

import cases

# What each of those that may be loud does say.
LOUD = {
    "balancing_bias_drifts": (cases.WARNS, "`bias`: it has different values"),
    "functional_call_full_weights": (cases.RAISES, "not that of this rank's 2 of the 4 experts"),
    "model_state_of_rank_0": (cases.RAISES, "the state dict is another rank's part"),
    "one_seed_after_sharding": (cases.WARNS, "experts 0 and 2 are on different ranks"),
    "optimizer_state_of_rank_0": (cases.RAISES, "loaded state is another rank's part"),
    "stock_clip_grad_norm": (cases.RAISES, "clipping by a local norm"),
    "zero_redundancy_optimizer": (cases.RAISES, "ZeroRedundancyOptimizer would broadcast"),
}


@cases.each("training")
def test_case(two_ranks, binary, case):
    outcome = case.check(two_ranks, binary)
    kind, text = LOUD.get(case.name, (cases.RIGHT, ""))
    assert outcome.kind == kind
    assert text in outcome.text
