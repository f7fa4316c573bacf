"""Arrays and tables in, tables out. No files and no printing."""
