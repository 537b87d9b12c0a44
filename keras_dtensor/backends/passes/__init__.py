"""Passes over a traced step that serve both backends."""
