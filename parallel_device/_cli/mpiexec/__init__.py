"""`parallel-device mpiexec`: an mpi4py program, with each rank a Python process or a thread."""
