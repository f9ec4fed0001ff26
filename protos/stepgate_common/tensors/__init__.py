"""Arrays as data: their types, statistics, regions and encodings."""
