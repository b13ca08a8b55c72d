"""What runs a model: ONNX Runtime on a CPU or GPU, or native Paddle."""
