"""What travels: typed messages, tensor layout, codecs and their kernels, errors."""
