"""The engine that is native DTensor."""
