"""gpuload beside other loaders, each in a process and an environment of its own."""
