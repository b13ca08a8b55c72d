"""What programs written for paddle.inference need beyond the predictor itself."""
