# The public names, one a line. Editors, the API reference and the lazy imports all read this list.
from .auto import ReferenceConfig as ReferenceConfig
from .auto import ReferenceForConditionalGeneration as ReferenceForConditionalGeneration
from .auto import ReferenceProcessor as ReferenceProcessor
from .building import build as build
from .building import save_language_model as save_language_model
from .comparison import compare as compare
from .study import small_study as small_study
from .training import train as train
