"""The child process in which Paddle, paddle2onnx and the graph tools run, and the way to talk to it."""
