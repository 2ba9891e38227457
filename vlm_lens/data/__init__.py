"""Photos, samples and labelled data sets."""

from vlm_lens._lazy import exports

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "load_photo": "photos",
        "example_photos": "examples",
        "coco_panoptic": "panoptic",
        "coco_instances": "instances",
        "mask_folders": "masks",
        "download_coco": "download",
        "LabelledData": "labelled",
        "LabelledPhoto": "labelled",
        "patch_labels": "patches",
    },
)
