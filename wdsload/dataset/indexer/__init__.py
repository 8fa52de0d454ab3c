"""Make the missing indexes of other programs' tars."""
