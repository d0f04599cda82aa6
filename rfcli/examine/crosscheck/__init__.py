"""The second witness: measures the untraced model. It knows nothing of the tracer, nor of the layer list."""
