"""The state and disturbance estimator: its design, and the integer controller around it."""
