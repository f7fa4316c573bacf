"""Parse, call, print. Commands import their work when they run, so --help is instant."""
