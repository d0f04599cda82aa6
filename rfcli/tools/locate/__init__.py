"""`rfcli locate`: from one output to its inputs, or from one input to its outputs."""
