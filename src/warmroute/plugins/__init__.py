"""Built-in plugins, one to a file. A file is found by living in one of these folders."""
