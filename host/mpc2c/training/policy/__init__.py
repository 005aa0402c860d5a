"""Train a network to replace an MPC: imitation, closed-loop tuning and architecture search."""
