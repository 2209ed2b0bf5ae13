"""Fitting a model to one hospital's films, without the films that trained it."""
