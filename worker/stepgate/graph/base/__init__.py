"""What needs no graph: element types, static shapes, errors and nested structures."""
