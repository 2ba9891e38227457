# The public names, one a line. Editors, the API reference and the lazy imports all read this list.
from .bound import SAE as SAE
from .loading import load as load
from .training import train as train
