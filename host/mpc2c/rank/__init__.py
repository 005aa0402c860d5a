"""The KKT rank condition: whether the solution is a Lipschitz function of the inputs."""
