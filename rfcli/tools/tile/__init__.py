"""`rfcli tile`: how to run a network in pieces, or live."""
