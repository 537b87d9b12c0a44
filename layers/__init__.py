"""Keras's layers with layouts: each takes `<weight>_layout=` and `output_layout=`."""

from .mixture_of_experts import MixtureOfExperts
from .sharded_embedding import ShardedEmbedding
from .stock import (
    BatchNormalization,
    Conv1D,
    Conv2D,
    Conv3D,
    Dense,
    EinsumDense,
    Embedding,
    GroupQueryAttention,
    LayerNormalization,
    MultiHeadAttention,
    Relayout,
    ReversibleEmbedding,
    RMSNormalization,
)

__all__ = [
    "BatchNormalization",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "Dense",
    "EinsumDense",
    "Embedding",
    "GroupQueryAttention",
    "LayerNormalization",
    "MixtureOfExperts",
    "MultiHeadAttention",
    "RMSNormalization",
    "Relayout",
    "ReversibleEmbedding",
    "ShardedEmbedding",
]
