"""The serial link between the host and the firmware."""
