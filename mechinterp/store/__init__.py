"""HDF5 states, run folders, tables and audio: the only code that knows file formats."""
