# The public names, one a line. Editors, the API reference and the lazy imports all read this list.
from .fourier import log_amplitude_curve as log_amplitude_curve
from .fourier import relative_log_amplitude as relative_log_amplitude
from .pca import principal_angles as principal_angles
from .search import best_detectors as best_detectors
from .similarity import cka as cka
