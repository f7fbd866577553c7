"""How the first release matched an OrderedDict's parts to a model, for the files it wrote."""

from ponder.data import nested
from ponder.data.nested import Nest


def with_sorted_keys(signature: Nest) -> Nest:
    """Make each OrderedDict a dict. That release gave its parts, in order, to the sorted keys."""
    if isinstance(signature, dict):
        plain: Nest = {key: with_sorted_keys(part) for key, part in signature.items()}
        shapes = [[tensor.shape for tensor in nested.leaves(nest)] for nest in (plain, signature)]
        return plain if shapes[0] == shapes[1] else signature  # It could not train the others.
    return tuple(map(with_sorted_keys, signature)) if type(signature) is tuple else signature
