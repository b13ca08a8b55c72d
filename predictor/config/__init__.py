"""AnalysisConfig, with all the methods of Paddle's Config."""
