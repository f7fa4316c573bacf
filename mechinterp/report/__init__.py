"""Tables in; figures, HTML and terminal summaries out."""
