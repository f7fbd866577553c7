"""Tree search: one forest of arrays and one search loop, shared by every algorithm."""
