"""Whatever its experts and its loop do, a model is right, or an error says why not."""

import os
import re
import subprocess
from collections import Counter

import cases
from exactness_draws import EACH_TRAIT_ONCE, draw
from exactness_traits import LIBRARY

# A count, or "first:last" with both included.
_DRAWS = os.environ.get("EPWEAVE_DRAWS", str(EACH_TRAIT_ONCE + 20))
_FIRST, _LAST = map(int, _DRAWS.split(":")) if ":" in _DRAWS else (0, int(_DRAWS) - 1)
_STATE = re.compile(r"the experts change|updates its buffers|there is a hook|shares `RAMPS`")


def _outcome(ranks, folder, seed):
    try:
        return cases.outcome_on(ranks, *(folder / side / str(seed) for side in ("before", "after")))
    except AssertionError as error:
        return cases.Outcome(cases.WRONG, str(error)[-1500:])


def test_no_draw_is_wrong_and_no_harmless_one_is_an_error(two_ranks, binary, tmp_path):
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
            kind, text, way = _outcome(two_ranks, tmp_path, seed)
        else:
            code = re.search(rf"after/{seed}/model.py.*?(EP\d{{3}}.*)", said)
            kind, text, way = (cases.REFUSED, code[1], "") if code else (cases.UNTOUCHED, "", "")
        counts["harmless" if is_harmless else "risky", kind, way] += 1
        if seed < EACH_TRAIT_ONCE and is_harmless and way == "gather" and not _STATE.search(text):
            kind = "gathered without need"
        if kind not in cases.ALLOWED["right" if is_harmless else "right or an error"]:
            faults.append(f"{tmp_path}/before/{seed}/model.py: {kind}: {text}")
            print(faults[-1], flush=True)
    print(sorted(counts.items()))
    assert faults == []
