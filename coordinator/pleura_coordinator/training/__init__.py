"""A run, from the offer of its plan to the delivery of its model."""
