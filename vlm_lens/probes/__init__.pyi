# The public names, one a line. Editors, the API reference and the lazy imports all read this list.
from .attention_mass import AttentionMass as AttentionMass
from .cka import CKA as CKA
from .feature_maps import FeatureMaps as FeatureMaps
from .fourier import Fourier as Fourier
from .gates import Gates as Gates
from .lens import Lens as Lens
from .linear.probe import LinearProbe as LinearProbe
from .pca import PCA as PCA
from .reconstruction import Reconstruction as Reconstruction
from .text_lens import TextLens as TextLens
from .top_patches import TopPatches as TopPatches
from .word_maps import WordConfidence as WordConfidence
from .word_maps import WordMaps as WordMaps
