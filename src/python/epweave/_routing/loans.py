"""Chooses which experts' weights to lend for one batch. Every rank comes to the same plan.

Time is counted in rows: the unit is what one expert takes for one row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .._ranks.placement import Placement

_LEVELS = 16  # How many limits are tried for the busiest rank, from the mean up.


class Loan(NamedTuple):
    expert: int
    borrower: int
    rows: Sequence[int]  # By sender: how many of its rows for the expert go to the borrower.


class Costs(NamedTuple):
    loan: float  # To send or receive one expert's weights.
    overhead: float  # To lend at all.


def plan_loans(
    loads: Sequence[Sequence[int]], placement: Placement, costs: Costs, *, may_split: bool
) -> list[Loan]:
    """The loans with which the batch ends soonest, which may be none.

    `loads[e][s]` is the number of rows that rank s has for expert e. Without `may_split`, those
    stay together.
    """
    before = [sum(sum(loads[e]) for e in held) for held in placement.held]
    mean, most = -(-sum(before) // placement.size), max(before)
    best: tuple[float, list[Loan]] = most, []
    for level in range(mean, most, 1 + (most - mean) // _LEVELS):
        rows = before.copy()
        loans = [
            loan
            for held in placement.held
            for expert in sorted(held, key=lambda e: -sum(loads[e]))
            if rows[placement.owners[expert]] > level
            for loan in _lend(expert, loads[expert], placement, rows, level, costs, may_split)
        ]
        ends = Counter(r for loan in loans for r in (placement.owners[loan.expert], loan.borrower))
        time = max(rows) + costs.loan * max(ends.values(), default=0) + costs.overhead
        if time < best[0]:
            best = time, loans
    return best[1]


def _lend(
    expert: int,
    by_sender: Sequence[int],
    placement: Placement,
    rows: list[int],
    level: int,
    costs: Costs,
    may_split: bool,
) -> list[Loan]:
    """Fills the idlest ranks up to `level` with this expert's rows, and updates `rows`."""
    owner, ranks, left, loans = placement.owners[expert], range(placement.size), [*by_sender], []
    for borrower in sorted(ranks, key=rows.__getitem__):
        wanted = min(rows[owner] - level, level - rows[borrower])
        taken = [0] * placement.size
        # The borrower's own rows first and the owner's last, since neither then travel.
        for sender in sorted(ranks, key=lambda r: (r != borrower, r == owner)):
            if may_split:
                taken[sender] = max(0, min(left[sender], wanted))
            elif left[sender] < 2 * wanted:
                taken[sender] = left[sender]
            wanted -= taken[sender]
        if sum(taken) <= costs.loan:
            break
        left = [had - gone for had, gone in zip(left, taken, strict=True)]
        rows[owner] -= sum(taken)
        rows[borrower] += sum(taken)
        loans.append(Loan(expert, borrower, taken))
    return loans
