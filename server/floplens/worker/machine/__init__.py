"""The virtual machine: its GPU, its kernels, and every patch that makes code see them."""
