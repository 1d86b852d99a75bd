"""``curvgan.doctor``: tries the package on one device, against plain PyTorch in float64 on the CPU."""
