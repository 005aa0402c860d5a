"""Hardware-in-the-loop tests and measurements on a running target."""
