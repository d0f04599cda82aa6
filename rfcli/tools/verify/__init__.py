"""`rfcli verify`: holds the analysis against the running model, position by position."""
