"""`flow evaluate` and `flow diagnose`: clips, their scores, and what each block call does."""
