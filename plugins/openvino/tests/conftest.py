import os

# So that on any machine the tests get the kernels of a processor without VNNI. It is read once, at the first use.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
