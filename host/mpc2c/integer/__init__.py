"""Integer networks: their bit-exact arithmetic, and the quantization of float networks."""
