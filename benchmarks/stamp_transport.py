"""Renews a transport's record of its model, and changes nothing else in the file.

python benchmarks/stamp_transport.py vlm_lens/lens/shipped/SmolVLM-256M-Instruct.safetensors

The model that the file names is loaded, and must pass the file's present record. Use this only where you know that
the transport was fitted on that checkpoint, unchanged.
"""

import sys
from pathlib import Path

import vlm_lens as vl
from vlm_lens.lens.transport import FORMAT
from vlm_lens.storage.files import read_tensors, write_tensors

path = Path(sys.argv[1])
transport = vl.load_transport(path)
model = vl.load(transport.meta["model"]["name"], dtype=transport.meta["dtype"], device_map="cpu")
transport.check(model)
tensors, header = read_tensors(path, "transport", FORMAT)
header["meta"]["model"] = model.identity
write_tensors(path, "transport", FORMAT, tensors, header)
print(f"{path} is for {model.identity['name']} at {model.identity['revision']}.")
