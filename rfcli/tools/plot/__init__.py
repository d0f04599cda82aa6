"""Pictures of a field: in the terminal, and as files. Only the modules that draw files import matplotlib."""
