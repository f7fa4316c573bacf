"""A study from its settings to its report: the only code that joins models, judges and files.

A package named `run` would hide the function `mi.run`.
"""
