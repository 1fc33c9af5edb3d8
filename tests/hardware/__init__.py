"""Programs whose results are compared between the backends, live or from a recording."""
