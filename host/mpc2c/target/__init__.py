"""Generate and build the firmware, upload it to a target, and connect to it."""
