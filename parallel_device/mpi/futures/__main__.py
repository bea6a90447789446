"""`-m mpi4py.futures`. The program takes over this namespace, so the code lies elsewhere."""

from parallel_device.mpi.futures._command import main

if __name__ == "__main__":
    main()
