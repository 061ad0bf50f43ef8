"""The signals whose weighted sum ranks the items. `term.Term` says what one provides, and `blend.TERMS` lists them.

A term's file imports torch only where it is used, since its settings are read by commands that need no torch.
"""
