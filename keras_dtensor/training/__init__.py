"""Distributions, sharded variables and the loops behind `fit`, written once for all engines."""
