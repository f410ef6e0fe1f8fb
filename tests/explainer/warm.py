"""For the server that ranks fork from. Kernels stay registered, so after this each rank's block opens at once."""

import repros

with repros.explain(quiet=True):
    pass
