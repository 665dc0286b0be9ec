"""Whatever people do to a model, before or after `patch`, it gives what its stock twin gives.

Each seed draws a model, a few edits and a way to call it. `DIFFERENTIAL_SEEDS=1000:5000` runs other
seeds than the quick sample, and `DIFFERENTIAL_SEEDS=1234` repeats one. With `-s`, a failing draw
is printed as soon as it is found.
"""

import os

import pytest

from .differential.calls import CALLS
from .differential.draws import Draw, Step, draw, run
from .differential.models import traits
from .differential.scene import EDITS
from .differential.verdicts import account, gaps, judge

pytestmark = pytest.mark.filterwarnings("ignore")


def seeds(is_thorough):
    default = "0:60" if is_thorough else "0:20"
    start, _, stop = os.environ.get("DIFFERENTIAL_SEEDS", default).partition(":")
    return range(int(start), int(stop or int(start) + 1))


def test_a_patched_model_gives_what_stock_gives(is_thorough):
    failures, voids, counted = [], 0, []
    for each in map(draw, seeds(is_thorough)):
        verdict = judge(each)
        voids += verdict.void is not None
        if each.counts and verdict.void is None:
            counted.append(verdict.ran_ops)
        if verdict.faults:
            failures.append(account(each, verdict))
            print(failures[-1], flush=True)
    total = len(seeds(is_thorough))
    print(f"{total} draws, {voids} void, {len(failures)} failed")
    print(f"our ops ran in {sum(counted)} of the {len(counted)} draws that counted them")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if total >= 50:
        assert voids < 0.35 * total
        assert sum(counted) > 0.8 * len(counted)


def changes_stock(name, model, call, seed):
    plain = Draw(seed, model, None, False, [], call)
    try:
        edited = run(plain._replace(steps=[Step("after", name, seed)]), False)
    except Exception:
        return False
    return bool(gaps(edited.values, run(plain, False).values))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EDITS if "neutral" not in EDITS[name].tags])
def test_an_edit_changes_what_stock_gives(name):
    """An edit that did nothing would prove nothing."""
    assert any(
        changes_stock(name, model, call, seed)
        for seed in range(8)
        for model in ("own_helpers", "qwen3", "qwen3_moe", "mistral")
        for call in ("forward", "training", "sampled")
        if EDITS[name].needs | CALLS[call].needs <= traits(model) | CALLS[call].tags
    )
