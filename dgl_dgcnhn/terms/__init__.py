"""The signals whose weighted sum ranks the items. `term.Term` says what one provides.

Each file that is registered here has one, and imports torch only where it is used, since its settings are read by
commands that need no torch.
"""

from importlib import import_module

from dgl_dgcnhn.terms.term import Term

# The search moves their weights in this order.
_FILES = (
    "graph",
    "own",
    "neighbours",
    "baskets",
    "followers",
    "sequence",
    "trend",
    "profile",
    "attributes",
    "popularity",
)

TERMS: list[Term] = [import_module(f"{__name__}.{name}").TERM for name in _FILES]
