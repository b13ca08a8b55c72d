"""Made-up inputs, for verification and for timing."""
