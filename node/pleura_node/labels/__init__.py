"""Labelled folders: which mask and which patient go with each film."""
