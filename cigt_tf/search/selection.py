"""From a budget to the request of one ordinary run."""

import bisect
import os
from collections.abc import Iterator, Mapping
from typing import Any

from cigt_tf.config import load_config
from cigt_tf.config.budget import Budget
from cigt_tf.console import logger, silence_progress
from cigt_tf.errors import CigtError
from cigt_tf.search.candidates import Candidate, Family, list_family_groups
from cigt_tf.search.costs import measure_cost
from cigt_tf.search.trials import run_trials
from cigt_tf.training.request import Request, resolve_new_run


def fit_request_to_budget(
    request: Request, overrides: Mapping[str, Any], budget: Budget, may_change_preset: bool
) -> Request:
    """Return the request for the most accurate variation of `request` that meets `budget`.

    Args:
        request: The run that would be trained without a budget.
        overrides: The user's, which `request` was resolved with.
        budget: Limits on the int8 file.
        may_change_preset: If no backbone fits, networks from scratch are tried.
    """
    _check_searchable(request)
    logger.info(
        "Searching for a network that fits. Latency and size are of the int8 file, on this machine."
    )
    search = _Search(request, overrides, budget)
    candidates = list(search.find_candidates())
    if not candidates and may_change_preset and request.config.network.backbone:
        search = _Search(resolve_new_run("photos", overrides), overrides, budget, search.costs)
        candidates = list(search.find_candidates())
    if not candidates:
        raise CigtError(
            f"No network meets {budget}. The minimum is {budget.find_minimum(search.costs)}."
        )
    requests = list(map(search.resolve_candidate, candidates))
    accuracies = []
    if len(candidates) > 1:
        for candidate, accuracy in zip(candidates, run_trials(requests), strict=True):
            logger.info(f"Trial of {candidate.name}: {accuracy:.1%} on held-out training images.")
            accuracies.append(accuracy)
    winner = accuracies.index(max(accuracies)) if accuracies else 0
    logger.info(f"Chosen: {candidates[winner].name}.")
    return requests[winner]


class _Search:
    """`costs` has every measurement so far."""

    def __init__(
        self,
        request: Request,
        overrides: Mapping[str, Any],
        budget: Budget,
        costs: list[Budget] | None = None,
    ) -> None:
        self._request, self._overrides, self._budget = request, overrides, budget
        self._description, self.costs = request.data.build_description(), costs or []

    def find_candidates(self) -> Iterator[Candidate]:
        """Yield the largest member of each family that fits."""
        size = max(self._description.preprocessing.shape[:2])
        for families in list_family_groups(self._request.config, size, self._overrides):
            largest = list(filter(None, map(self._find_largest, families)))
            yield from largest
            if any(not candidate.is_reduced for candidate in largest):
                return

    def resolve_candidate(self, candidate: Candidate) -> Request:
        return resolve_new_run(self._request.source, {**self._overrides, **candidate.overrides})

    def _find_largest(self, family: Family) -> Candidate | None:
        if not self._check_fit(family[0]):
            return None
        return family[bisect.bisect_left(family, True, 1, key=lambda c: not self._check_fit(c)) - 1]

    def _check_fit(self, candidate: Candidate) -> bool:
        config = load_config(self._request.source, {**self._overrides, **candidate.overrides})
        try:
            with silence_progress():
                cost = measure_cost(config, self._description, self._budget)
        except CigtError:  # its layers cannot take so small an image
            return False
        self.costs.append(cost)
        is_met, values = self._budget.allows(cost), self._budget.select_limits(cost)
        logger.info(f"  {candidate.name} needs {values}: {'fits' if is_met else 'over'}.")
        return is_met


def _check_searchable(request: Request) -> None:
    conflicts = {
        "a cascade, whose point `cigt export --latency` chooses": request.config.cascade.tiers,
        "--init_from, which fixes the network": request.config.init_from,
        "the variants thick and random": request.config.variant in ("thick", "random"),
        "several workers, whose timings differ": os.environ.get("TF_CONFIG"),
    }
    for name, is_used in conflicts.items():
        if is_used:
            raise CigtError(f"A budget cannot be used with {name}.")
