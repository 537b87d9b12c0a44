"""Folders in the format of Hugging Face's transformers, to and from KerasHub's models."""
