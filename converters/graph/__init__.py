"""ONNX graphs: building them, finding patterns in them, and reasoning about their sizes."""
