"""The float network, and its conversion to and from ONNX."""
