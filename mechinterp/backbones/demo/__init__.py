"""The bundled speech models, their codec and their vocabulary."""
