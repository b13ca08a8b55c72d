"""Old operators, written in those that today's Paddle runs and translates: one module for each family."""

from converters.paddle_model.legacy.respellings import boxes, detections, layers, renamed, sequences  # noqa: F401
