"""Settings, stages and resuming: the only code that joins the other parts."""
