"""The native CPU kernels: C++ in `csrc`, called through ctypes."""
