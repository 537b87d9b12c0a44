"""Distributions, the making of plans, and one module or folder for each kind of parallelism."""
