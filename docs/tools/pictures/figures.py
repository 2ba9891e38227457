"""The pictures of figures.md, and the text lens of lens.md."""

from matplotlib.figure import Figure

import vlm_lens as vl


def draw(model, photos):
    lens = vl.probes.TextLens(words=["cat", "dog"])
    result = model.probe(photos["cat"], lens, "Which animal is this? Answer in one word.")["text_lens"]
    yield "text-lens.png", result.plot()

    probes = [vl.probes.CKA(), vl.probes.Fourier()]
    results = model.probe(list(photos.values()), probes)
    blurred = model.probe(list(photos.values()), probes, edits=[vl.edits.low_pass(model, 0.2)])
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    results["cka"].plot(ax=left, cmap="magma", title="(a) CKA")
    results["fourier"].plot(ax=right, label="as it is")
    blurred["fourier"].plot(ax=right, label="low-pass", title="(b) Fine detail")
    yield "figures-shared.png", figure
