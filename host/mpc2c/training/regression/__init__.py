"""Supervised regression of a solver's outputs on its inputs."""
