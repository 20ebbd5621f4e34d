"""Scripts as new users write them. The other tests of training take each kind further."""

import cases

# What those say that cannot be right.
ERRORS = {
    "load_on_rank_0_then_ddp_stacked": "Load the checkpoint on every rank",
    "optimizer_holds_replaced_weights": "Make the optimizer after calling fully_shard",
    "optimizer_that_deals_out_its_work": "the ranks have made different changes",
    "tied_across_pipeline_stages": "one weight on two pipeline stages",
    "zero_redundancy_optimizer": "the ranks step different experts' weights",
}


@cases.each("training")
def test_case(two_ranks, binary, case):
    outcome = case.check(two_ranks, binary)
    assert outcome.kind == (cases.RAISES if case.name in ERRORS else cases.RIGHT), outcome.text
    assert ERRORS.get(case.name, "") in outcome.text
