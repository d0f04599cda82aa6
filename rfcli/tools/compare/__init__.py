"""`rfcli compare`: networks or saved reports, side by side."""
