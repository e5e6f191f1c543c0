"""The book's notebooks, installed as `ecoc_lit.book` so that `ecoc-lit notebooks` can copy them."""
