"""What a photo adds to a job for Gemma 3 27B, as its file and as pixels, and the client's time to pack it.

    python benchmarks/remote_photos.py [folder of photos]

Without a folder, photos are scikit-image's. Nothing is sent anywhere.
"""

import sys
import tempfile
import time

import vlm_lens as vl
from vlm_lens.remote.parcels import Packer
from vlm_lens.remote.shipping import serialise
from vlm_lens.testing.large import write_gemma3_27b

PHOTOS = 24


def main():
    samples = (
        vl.data.read_samples(sys.argv[1], "What?")[:PHOTOS] if sys.argv[1:] else vl.data.example_photos()
    )
    with tempfile.TemporaryDirectory() as folder:
        model = vl.load(write_gemma3_27b(folder), remote=True)
    for name, as_files in (("Files", True), ("Pixels", False)):
        packer = Packer(model.adapter, lambda as_files=as_files: as_files)
        started = time.process_time()
        parcels = [packer.pack(model.prepare_batch([sample])) for sample in samples]
        seconds = (time.process_time() - started) / len(samples)
        size = len(serialise([parcel.packed for parcel in parcels])) / len(samples)
        counted = sum(parcel.own + sum(parcel.shared.values()) for parcel in parcels) / len(samples)
        files = sum(bool(parcel.from_files) for parcel in parcels)
        print(
            f"{name}: {size / 1e6:.3f} MB a photo (a dry run counts {counted / 1e6:.3f}), {seconds:.2f} s of CPU; "
            f"{files} of {len(samples)} went as files"
        )


if __name__ == "__main__":
    main()
