"""Termination status of a minimization."""

import enum


class Status(enum.IntEnum):
    """Why a minimization stopped. Under `jit` or `vmap` it is an integer array, which compares with these."""

    RUNNING = 0
    CONVERGED = 1
    MAX_STEPS = 2
    FAILED = 3
    INTERRUPTED = 4

    @property
    def message(self) -> str:
        """A description of the status and, after a failure, its likely causes."""
        return {
            Status.RUNNING: "Still running.",
            Status.CONVERGED: "Converged: the loss stopped improving.",
            Status.MAX_STEPS: "Reached max_steps before convergence. Increase max_steps, or fit result.model again.",
            Status.FAILED: (
                "Failed: the loss or its gradient is not finite. Check for NaN or infinity in the data, "
                "a learning rate that is too large, or a square root at zero in a custom kernel."
            ),
            Status.INTERRUPTED: "Interrupted. The result is the best iterate found so far.",
        }[self]

    def __str__(self) -> str:
        return self.name.lower()
