"""What the router tells its operators: metrics, logs, traces, views and the dashboard."""
