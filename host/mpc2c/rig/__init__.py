"""A physical rig: its declaration, its firmware configuration, its simulation and its checks."""
