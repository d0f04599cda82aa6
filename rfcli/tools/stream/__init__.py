"""`rfcli stream`: the plan for running a network live."""
