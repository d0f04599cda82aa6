"""From what a user names and asks, on the command line or in a config file, to a verdict."""
