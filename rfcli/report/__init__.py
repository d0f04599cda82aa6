"""The forms in which a verdict prints: a table, JSON, CSV, Markdown, SARIF and annotations."""
