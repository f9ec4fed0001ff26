"""What a server does for its operator: logs, metrics, limits on holds, and alerts."""
