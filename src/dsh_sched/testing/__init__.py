"""Runs a scenario cancelled at every step in turn, and checks what must hold after each run."""

from .sweep import CancellationFailure, CancellationReport, check_cancellation
from .trial import invariant

__all__ = ["CancellationFailure", "CancellationReport", "check_cancellation", "invariant"]
