"""`Variable`, its creation, and the state that a model holds."""
