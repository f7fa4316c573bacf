"""Devices, memory and kernels: what the engine and the judge both need to run a network well."""
