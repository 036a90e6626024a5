"""The last few minutes, what is wrong, and the dashboard that shows both."""
