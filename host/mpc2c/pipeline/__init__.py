"""Runs the stages of a command and stores their results in a run directory."""
