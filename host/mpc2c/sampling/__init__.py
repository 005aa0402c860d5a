"""Labels: solved cases that cover the inputs a network will meet."""
