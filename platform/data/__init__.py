"""Reading and checking a case, its labels and masks, splits, and phantoms."""
