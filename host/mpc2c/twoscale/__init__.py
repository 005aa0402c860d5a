"""Two-scale networks for the optimal control of convection-dominated equations."""
