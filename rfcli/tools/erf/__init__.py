"""`rfcli erf`: measures the effective field on the real model."""
