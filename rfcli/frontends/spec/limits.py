"""How large a spec may be. Each limit lies far above real use; docs/specs.md lists them."""

MAX_BYTES = 4 << 20
MAX_NESTING = 120
MAX_LAYERS = 100_000
MAX_KERNEL = 1 << 20
MAX_NUMBER = 10**18
MAX_MAGNITUDE = 10**120
"""Of a jump, a length or a count of channels, as the layers multiply them up."""
MAX_WORK = 2_000_000
"""Taps that must be followed one by one: those of each phase after upsampling, and those in copied padding."""
