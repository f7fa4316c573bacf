"""TransformerLens and nnsight over our backbones. Each is imported only when it is used."""
