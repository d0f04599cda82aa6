"""How large a spec may be. Each limit lies far above real use; docs/specs.md lists them."""

MAX_BYTES = 4 << 20
MAX_NESTING = 120
MAX_LAYERS = 100_000
MAX_KERNEL = 1 << 20
MAX_NUMBER = 10**18
MAX_MAGNITUDE = 10**120
"""The limit on a jump, a length or a channel count, which grow by multiplication from layer to layer."""
MAX_WORK = 2_000_000
"""The limit on taps that are followed one by one: those of each phase after upsampling, and of copied padding."""
