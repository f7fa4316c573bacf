"""One registered `Experiment` a file or folder. `runs/experiment.py` lists them."""
