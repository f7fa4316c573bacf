"""One adapter for each model family, behind `protocol.Backbone`, and a lazy registry."""
