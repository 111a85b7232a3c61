"""What an engine tells its operators: metrics, stat loggers and traces."""
