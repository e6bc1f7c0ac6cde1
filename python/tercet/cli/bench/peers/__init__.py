"""Other libraries' kernels as contenders, a module for each operator. None need be installed."""
