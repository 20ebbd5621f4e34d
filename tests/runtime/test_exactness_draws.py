"""Whatever its experts and its loop do, a model is right or loud. It is never silently wrong."""

import os
import re
import subprocess
import warnings
from collections import Counter

import cases
import torch.distributed as dist
from exactness_draws import EACH_TRAIT_ONCE, draw
from exactness_traits import LIBRARY

import epweave

# A count, or "first:last" with both included.
_DRAWS = os.environ.get("EPWEAVE_DRAWS", str(EACH_TRAIT_ONCE + 20))
_FIRST, _LAST = map(int, _DRAWS.split(":")) if ":" in _DRAWS else (0, int(_DRAWS) - 1)


def _outcome(folder, seed):
    original, rewritten = (cases.load(folder / side / str(seed)) for side in ("before", "after"))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", epweave.ExpertParallelWarning)
        try:
            said = cases.compare(original, rewritten, dist.get_rank())
        except epweave.ExpertParallelError as error:
            assert "timed out" not in str(error)
            return cases.RAISES, str(error)
    for warning in warned:
        if warning.category is epweave.ExpertParallelWarning:
            return cases.WARNS, str(warning.message)
    return (cases.RIGHT, "") if said == cases.RIGHT else (cases.WRONG, said)


def _verdict(ranks, folder, seed):
    try:
        outcomes = ranks.run(_outcome, folder, seed, seconds=600)
    except AssertionError as error:
        return "failed", str(error)[-1500:]
    if len({kind == cases.RAISES for kind, _ in outcomes}) > 1:
        ranks.restart()
        return "failed", f"only one rank raised: {outcomes}"
    order = cases.RAISES, cases.WARNS, cases.WRONG, cases.RIGHT
    return min(outcomes, key=lambda outcome: order.index(outcome[0]))


def test_no_draw_is_silently_wrong_and_no_harmless_one_is_loud(two_ranks, binary, tmp_path):
    draws = {seed: draw(seed) for seed in range(_FIRST, _LAST + 1)}
    for seed, (source, _) in draws.items():
        for side in ("before", "after"):
            (folder := tmp_path / side / str(seed)).mkdir(parents=True)
            (folder / "model.py").write_text(source)
            (folder / "lib.py").write_text(LIBRARY)
    command = [binary, "rewrite", "after"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    counts, faults = Counter(), []
    for seed, (source, is_harmless) in draws.items():
        if (tmp_path / f"after/{seed}/model.py").read_text() != source:
            kind, text = _verdict(two_ranks, tmp_path, seed)
        else:
            code = re.search(rf"after/{seed}/model.py.*?(EP\d{{3}}.*)", said)
            kind, text = (cases.REFUSED, code[1]) if code else (cases.WRONG, "passed over")
        counts["harmless" if is_harmless else "risky", kind] += 1
        if kind in (cases.WRONG, "failed") or (is_harmless and kind != cases.RIGHT):
            faults.append(f"{tmp_path}/before/{seed}/model.py: {kind}: {text}")
            print(faults[-1], flush=True)
    print(sorted(counts.items()))
    assert faults == []
