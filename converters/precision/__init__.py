"""The rewrites that change the answer, each only on request: float16 and int8."""
