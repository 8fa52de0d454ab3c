"""Which sample comes when: arithmetic on sample numbers, with no I/O and no torch.

Saved states rely on the orders computed here, so changing one needs a new state version.
"""
