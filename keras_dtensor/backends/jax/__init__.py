"""Keras on JAX."""

from .adapter import Adapter

__all__ = ["Adapter"]
