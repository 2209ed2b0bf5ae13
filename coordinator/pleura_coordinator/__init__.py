"""The coordinator: enrolment, rounds, aggregation and pretraining. It never sees a patient."""

from pleura_shared import __version__

__all__ = ["__version__"]
