"""The command: converts a SavedModel or a GraphDef offline, without its Python code."""
