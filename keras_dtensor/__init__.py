"""Sharded training for any Keras 3 model, on JAX and TensorFlow."""

from . import layers  # type: ignore[attr-defined]  # mapped in from the top-level folder
from .runtime import initialize, shutdown
from .sharding import EngineError, Layout, LayoutError, LayoutMap, Mesh, Plan
from .training.annotating import annotate
from .training.api import distribute, plan
from .training.distributions import DataParallel, FullySharded, ModelParallel
from .training.variable import Variable

__all__ = [
    "DataParallel",
    "EngineError",
    "FullySharded",
    "Layout",
    "LayoutError",
    "LayoutMap",
    "Mesh",
    "ModelParallel",
    "Plan",
    "Variable",
    "annotate",
    "distribute",
    "initialize",
    "layers",
    "plan",
    "shutdown",
]
