"""Neural networks: modules, layers, activations, initialisers and losses."""

from abstract_api.nn._cache import KeyValueCache as KeyValueCache
from abstract_api.nn._freezing import freeze as freeze, trainable as trainable, unfreeze as unfreeze
from abstract_api.nn._module import Module as Module, static as static
