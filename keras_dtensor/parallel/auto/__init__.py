"""`AutoParallel`: plans that the solver picks from a traced step."""
