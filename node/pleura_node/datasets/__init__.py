"""Labelled films: their masks, their patients, and a cache of both."""
