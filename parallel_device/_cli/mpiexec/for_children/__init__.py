"""This folder is on a rank's path, which `multiprocessing` passes on to its children."""
