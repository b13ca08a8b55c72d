"""Keeps feature maps in ONNX Runtime's blocked layout from one convolution to the next.

ONNX Runtime's own pass goes back to the plain layout for biases, gates, odd channel counts and shuffles, and those
round trips can cost as much as the convolutions.
"""
