"""The child process in which Paddle and paddle2onnx run."""
