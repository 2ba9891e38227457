# The public names, one a line. Editors, the API reference and the lazy imports all read this list.
from .coco import write_coco as write_coco
from .models import FAMILIES as FAMILIES
from .models import tiny as tiny
from .parts import photo as photo
from .report import CheckError as CheckError
from .report import check as check
