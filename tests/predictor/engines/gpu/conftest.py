import os

from tests.predictor.engines.gpu.stand_in.building import VARIABLE

# A process chooses its CUDA libraries once, so test_on_the_stand_in.py runs these in another.
collect_ignore = [] if VARIABLE in os.environ else ["stand_in"]
