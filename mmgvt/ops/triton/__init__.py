"""The GPU kernels, in `kernels/`, and the code that launches them.

`operators` registers them with torch, and `self_test` says whether `auto` may take them. Neither imports Triton: the
files that do are imported at the first launch.
"""
