"""Closed loops on the host: a plant under its MPC, a network or any other controller."""
