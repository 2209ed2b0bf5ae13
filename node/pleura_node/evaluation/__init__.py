"""A model's masks against a person's."""
