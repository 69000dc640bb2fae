"""How many cuts of a size one batch may hold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from preflight.memory.budget import Budget
from preflight.memory.profile import Profile


@dataclass(frozen=True)
class Capacity:
    profile: Profile
    budget: Budget
    max_batch_seconds: float | None = None  # the user's cap on padded audio

    def by_memory(self, seconds: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        cuts = self.profile.train.capacity(seconds, tokens, self.budget.usable_bytes)
        ceiling = self.profile.limits.max_cuts
        return cuts if ceiling is None else np.minimum(cuts, ceiling)

    def __call__(self, seconds: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        cuts = self.by_memory(seconds, tokens)
        if self.max_batch_seconds is None:
            return cuts
        allowed = np.maximum(np.floor(self.max_batch_seconds / np.asarray(seconds)), 1)
        return np.minimum(cuts, allowed).astype(np.int64)

    def longest_alone(self, tokens: np.ndarray, up_to: float) -> np.ndarray:
        """For each token count, the longest cut that fits alone: ``up_to`` at most, 0 if none does."""
        low, high = np.zeros(len(tokens)), np.full(len(tokens), up_to)
        low[self.by_memory(high, tokens) > 0] = up_to
        for _ in range(50):
            middle = (low + high) / 2
            fits = self.by_memory(middle, tokens) > 0
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return low
